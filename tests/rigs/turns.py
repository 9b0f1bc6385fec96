"""A chat whose second turn does not repeat what the first wrote, so that every cache has to go back."""


def two_turns(engine, **options):
    engine.reset()
    messages = [{"role": "user", "content": "A first question, long enough for a checkpoint."}]
    first = engine.generate(messages, max_tokens=40, **options)
    messages += [{"role": "assistant", "content": first.text[:20]}, {"role": "user", "content": "And?"}]
    return first, engine.generate(messages, max_tokens=40, **options)
