CREATE TABLE IF NOT EXISTS `applock_outbox` (
	seq          bigint NOT NULL AUTO_INCREMENT PRIMARY KEY,
	id           varbinary(128) NOT NULL UNIQUE,
	topic        varchar(255) NOT NULL,
	msg_key      varbinary(512) NOT NULL,
	payload      mediumblob NOT NULL,
	created_at   bigint NOT NULL,
	due_at       bigint,
	delivered_at bigint NOT NULL DEFAULT 0,
	lease        bigint,
	attempts     int NOT NULL DEFAULT 0,
	last_error   varchar(1000),
	not_before   bigint NOT NULL DEFAULT 0,
	KEY by_key (delivered_at, msg_key, seq),
	KEY by_delay (not_before, delivered_at, msg_key, seq)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin
