"""JSON Schemas, enforced with llguidance.

A schema goes through four steps. `document` reads and checks it. `narrowing` rewrites it in the few keywords
that llguidance enforces. `matching` runs llguidance over the reply's bytes. If the schema has keywords that
no grammar can express, such as `uniqueItems`, `guard` checks each value as it ends.
"""
