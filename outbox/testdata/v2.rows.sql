INSERT INTO applock_outbox (id, topic, msg_key, payload, created_at, due_at, delivered_at, lease, attempts, last_error, not_before) VALUES
(x'64', 'dead', x'44', x'00ff', 1700000000000, NULL, 0, NULL, 20, 'declined', 0),
(x'65', 'behind dead', x'44', x'', 1700000000000, 1700000000000, 0, NULL, 0, NULL, 0),
(x'67', 'delivered', x'47', x'', 1700000000072, NULL, 1700000000078, NULL, 0, NULL, 0),
(x'66', 'leased', x'46', x'', 1700000000084, 4853600000086, 0, 899264780388382189, 0, NULL, 0),
(x'63', 'lease expired', x'43', x'', 1700000000089, 1700000060093, 0, 1177061041236722147, 0, NULL, 0),
(x'62', 'failed once', x'42', x'', 1700000000097, 1700000005127, 0, NULL, 1, 'timeout', 0),
(x'61', 'no key', x'', x'7b7d', 1700000000099, 1700000000099, 0, NULL, 0, NULL, 0),
(x'68', 'delayed', x'48', x'', 4853600000101, 4853600000101, 0, NULL, 0, NULL, 4853600000101),
(x'69', 'behind delayed', x'48', x'', 1700000000100, 1700000000100, 0, NULL, 0, NULL, 0),
(x'6a', 'delay over', x'4a', x'', 1700000001102, 1700000001102, 0, NULL, 0, NULL, 1700000001102)
