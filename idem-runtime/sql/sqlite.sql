CREATE TABLE IF NOT EXISTS idem_records (
    id BLOB NOT NULL PRIMARY KEY,
    value BLOB NOT NULL,
    expires_at INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS idem_records_expiry ON idem_records (expires_at);
