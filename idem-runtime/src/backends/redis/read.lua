#!lua flags=allow-oom
-- Not flagged no-writes, so that a demoted primary refuses it rather than answer from stale data.
return {redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1])}
