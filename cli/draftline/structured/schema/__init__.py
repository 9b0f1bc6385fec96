"""Holds a reply to a JSON Schema.

`document` reads the schema, and `narrowing` rewrites it in the keywords that llguidance enforces. `matching`
runs llguidance over the reply's bytes. For keywords that no grammar can express, such as `uniqueItems`,
`guard` validates each value as it ends. `compiler` puts these together.
"""
