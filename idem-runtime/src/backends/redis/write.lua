#!lua flags=allow-oom
-- For each key, ARGV has the value to replace, the new value and its lifetime in milliseconds.
-- Returns nil if all were written, or else for each key the value in the way or nil.
local call, keys, arguments = redis.call, KEYS, ARGV
local held, written, refused = call('MGET', unpack(keys)), {}, false
for i = 1, #keys do
  local key, value = keys[i], arguments[3 * i - 1]
  local now = written[key] or held[i]
  if not now or now == arguments[3 * i - 2] or now == value then
    call('SET', key, value, 'PX', arguments[3 * i])
    written[key], now = value, false
  end
  held[i], refused = now, refused or now
end
return refused and held
