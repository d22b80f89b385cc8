CREATE TABLE IF NOT EXISTS `applock_once` (
  op_key binary(32) NOT NULL PRIMARY KEY,
  resource text NOT NULL,
  op_id text NOT NULL,
  request_hash binary(32) NOT NULL,
  result longblob NULL,
  created_at datetime(6) NOT NULL,
  INDEX `applock_once_created_at` (created_at)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin
