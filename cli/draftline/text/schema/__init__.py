"""From a JSON Schema to a llama.cpp grammar that writes nothing but instances of it.

The converter in llama-cpp-python lets line breaks into strings and skips keywords such as `minimum`, so its
output does not always validate. Here a keyword is either enforced or refused.
"""
