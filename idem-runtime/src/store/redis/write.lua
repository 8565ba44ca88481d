#!lua flags=allow-oom
-- For each key, ARGV has the value to replace, the new value and its lifetime in milliseconds.
-- Returns, for each key, the value in the way or nil.
local held = redis.call('MGET', unpack(KEYS))
local written = {}
for i, key in ipairs(KEYS) do
  local now, value = written[key] or held[i], ARGV[3 * i - 1]
  if not now or now == ARGV[3 * i - 2] or now == value then
    redis.call('SET', key, value, 'PX', ARGV[3 * i])
    written[key], now = value, false
  end
  held[i] = now
end
return held
