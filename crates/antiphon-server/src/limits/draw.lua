-- `bucket::outcome`, as one atomic step. Times are microseconds, which a Lua number holds exactly.
-- KEYS[1] is a hash with the time at which each of three buckets is full.
-- ARGV has a cost and an allowance for each and then, in tests, the time. Returns the backlogs found.
local clock = redis.call('TIME')
local now = tonumber(ARGV[7]) or clock[1] * 1e6 + clock[2]
local full_at = redis.call('HMGET', KEYS[1], 1, 2, 3)

local found, is_allowed = {}, true
for i = 1, 3 do
  found[i] = math.max((tonumber(full_at[i]) or 0) - now, 0)
  is_allowed = is_allowed and found[i] <= tonumber(ARGV[2 * i])
end

if is_allowed then
  local longest = 0
  for i = 1, 3 do
    local backlog = math.max(found[i] + ARGV[2 * i - 1], 0)
    redis.call('HSET', KEYS[1], i, string.format('%.0f', now + backlog))
    longest = math.max(longest, backlog)
  end
  -- Full buckets need no record.
  redis.call('EXPIRE', KEYS[1], math.ceil(longest / 1e6) + 60)
end
return found
