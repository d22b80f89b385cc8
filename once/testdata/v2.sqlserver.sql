IF OBJECT_ID(N'[applock_once]', N'U') IS NULL
BEGIN
  CREATE TABLE [applock_once] (
    op_key binary(32) NOT NULL PRIMARY KEY,
    resource nvarchar(max) NOT NULL,
    op_id nvarchar(max) NOT NULL,
    request_hash binary(32) NOT NULL,
    result varbinary(max) NULL,
    created_at datetime2(6) NOT NULL
  );
  CREATE INDEX [applock_once_created_at] ON [applock_once] (created_at);
END
