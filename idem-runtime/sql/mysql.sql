CREATE TABLE IF NOT EXISTS idem_records (
    id VARBINARY(16) PRIMARY KEY,
    value LONGBLOB NOT NULL,
    expires_at BIGINT NOT NULL,
    INDEX idem_records_expiry (expires_at)
) ENGINE = InnoDB;
