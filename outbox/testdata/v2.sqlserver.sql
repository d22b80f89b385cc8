IF OBJECT_ID(N'[applock_outbox]', N'U') IS NULL CREATE TABLE [applock_outbox] (
	seq          bigint IDENTITY(1, 1) NOT NULL,
	id           varbinary(128) NOT NULL,
	topic        nvarchar(255) NOT NULL,
	msg_key      varbinary(512) NOT NULL,
	payload      varbinary(max) NOT NULL,
	created_at   bigint NOT NULL,
	due_at       bigint NULL,
	delivered_at bigint NOT NULL DEFAULT 0,
	lease        bigint NULL,
	attempts     int NOT NULL DEFAULT 0,
	last_error   nvarchar(1000) NULL,
	not_before   bigint NOT NULL DEFAULT 0,
	PRIMARY KEY CLUSTERED (seq) WITH (ALLOW_PAGE_LOCKS = OFF),
	UNIQUE (id) WITH (ALLOW_PAGE_LOCKS = OFF),
	UNIQUE (delivered_at, msg_key, seq) WITH (ALLOW_PAGE_LOCKS = OFF),
	UNIQUE (not_before, delivered_at, msg_key, seq) WITH (ALLOW_PAGE_LOCKS = OFF)
)
