CREATE TABLE keys (
    -- Empty for this folder's own keys. Otherwise the address of the Redis that the row is a copy from.
    store TEXT NOT NULL,
    id TEXT NOT NULL,
    revoked INTEGER NOT NULL,
    -- The whole key, in the form that Redis holds too. It has the hash of the secret, never the secret.
    json TEXT NOT NULL,
    PRIMARY KEY (store, id)
) STRICT;

CREATE TABLE usage (
    -- YYYY-MM-DD, in UTC.
    day TEXT NOT NULL,
    key TEXT NOT NULL,
    model TEXT NOT NULL,
    -- metadata.user_id, or empty.
    user TEXT NOT NULL,
    requests INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    cache_read_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    -- At the prices of the time. NULL if the model had none.
    dollars REAL,
    PRIMARY KEY (day, key, model, user)
) STRICT, WITHOUT ROWID;
