CREATE TABLE IF NOT EXISTS idem_records (
    id BYTEA PRIMARY KEY,
    value BYTEA NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX IF NOT EXISTS idem_records_expiry ON idem_records (expires_at);
