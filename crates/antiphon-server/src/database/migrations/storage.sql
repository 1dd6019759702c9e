-- Times are in microseconds since the epoch. Ids sort by the time at which they were made.

CREATE TABLE files (
    -- Also the name of its content in the `files` folder.
    id TEXT PRIMARY KEY,
    workspace TEXT NOT NULL,
    filename TEXT NOT NULL,
    mime_type TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER
) STRICT, WITHOUT ROWID;

CREATE INDEX files_by_workspace ON files (workspace, id, expires_at, bytes);

CREATE TABLE batches (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    workspace TEXT NOT NULL,
    -- The id of the key that it runs as, never the key.
    key TEXT NOT NULL,
    -- The headers that say which API its items speak.
    version TEXT NOT NULL,
    betas TEXT NOT NULL,
    -- JSON: for each model name in its items, the model that it stood for.
    models TEXT NOT NULL DEFAULT '{}',
    -- Callers see only those that are open or have ended.
    stage TEXT NOT NULL CHECK (stage IN ('arriving', 'open', 'ended', 'deleted')),
    bytes INTEGER NOT NULL DEFAULT 0,
    size INTEGER NOT NULL DEFAULT 0,
    succeeded INTEGER NOT NULL DEFAULT 0,
    errored INTEGER NOT NULL DEFAULT 0,
    canceled INTEGER NOT NULL DEFAULT 0,
    expired INTEGER NOT NULL DEFAULT 0,
    created_at INTEGER NOT NULL,
    cancel_initiated_at INTEGER,
    ended_at INTEGER,
    archived_at INTEGER
) STRICT;

CREATE INDEX batches_by_workspace ON batches (workspace, id);
CREATE INDEX batches_by_stage ON batches (stage, archived_at, created_at);

-- The requests that have no result yet. One transaction removes an item and adds its result.
CREATE TABLE batch_items (
    batch INTEGER NOT NULL REFERENCES batches,
    -- Its place in the queue.
    rank BLOB NOT NULL,
    custom_id TEXT NOT NULL,
    params BLOB NOT NULL,
    UNIQUE (batch, rank)
) STRICT;

CREATE TABLE batch_results (
    batch INTEGER NOT NULL REFERENCES batches,
    custom_id TEXT NOT NULL,
    -- The whole line of the results, without its line break.
    line BLOB NOT NULL,
    UNIQUE (batch, custom_id)
) STRICT;
