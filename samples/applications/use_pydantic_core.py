"""Validates and serializes records: use_pydantic_core.py SEED. Prints a digest."""

import hashlib
import json
import random
import sys

from pydantic_core import SchemaSerializer, SchemaValidator, ValidationError
from pydantic_core import core_schema as types

FIELDS = {
    "name": types.str_schema(pattern="^[a-z]+[0-9]*$"),
    "age": types.int_schema(ge=0),
    "joined": types.datetime_schema(),
    "site": types.url_schema(),
    "scores": types.list_schema(types.union_schema([types.float_schema(), types.str_schema()])),
}
SCHEMA = types.typed_dict_schema({n: types.typed_dict_field(t) for n, t in FIELDS.items()})

chance, digest = random.Random(sys.argv[1]), hashlib.sha256()
validator, serializer = SchemaValidator(SCHEMA), SchemaSerializer(SCHEMA)
records = [
    {
        "name": f"user{chance.randrange(999)}",
        "age": chance.randrange(-5, 90),
        "joined": f"20{chance.randrange(10, 30)}-03-{chance.randrange(10, 29)}T10:00:00Z",
        "site": f"https://example.org/{chance.randrange(999)}?page=2",
        "scores": [chance.choice([chance.random(), "none"]) for _ in range(chance.randrange(6))],
    }
    for _ in range(1000)
]
for text in [json.dumps(record) for record in records] * 200:
    try:
        digest.update(serializer.to_json(validator.validate_json(text)))
    except ValidationError as error:
        digest.update(error.json().encode())
print(digest.hexdigest())
