-- Runs a batch of operations, unless its sender has given up on it.
-- KEYS: the sender's receipt, then the states of each request in turn.
-- ARGV: the batch's number, then the requests. With no requests, it recalls that batch.

-- cjson would cut a number to 14 digits.
local function to_json(value)
  if type(value) == "number" then return value == 0 and "0" or string.format("%.17g", value) end
  if type(value) ~= "table" then return cjson.encode(value) end
  local parts = {}
  if value[1] == nil and next(value) then
    for name, item in pairs(value) do parts[#parts + 1] = to_json(name) .. ":" .. to_json(item) end
    return "{" .. table.concat(parts, ",") .. "}"
  end
  for index = 1, #value do parts[index] = to_json(value[index]) end
  return "[" .. table.concat(parts, ",") .. "]"
end

local number = tonumber(ARGV[1])
local latest, latest_replies = cmsgpack.unpack(redis.call("GET", KEYS[1]) or "")

local function leave_receipt(replies)
  redis.call("SET", KEYS[1], cmsgpack.pack(number, replies), "EX", RECEIPT_SECONDS)
  return replies
end

if latest and latest >= number then return latest == number and latest_replies or "null" end
-- The batch may still be on its way. This receipt stops it if it arrives.
if #ARGV == 1 then return leave_receipt("null") end

local time = redis.call("TIME")
local now = time[1] + time[2] / 1e6
local loaded, changed, expiries = {}, {}, {}

local function load(machine, key)
  local stored = changed[key]
  if stored == nil then stored = redis.pcall("GET", key) end
  if not stored then return machine.fresh() end
  local is_readable, version, state = pcall(cmsgpack.unpack, stored)
  if is_readable and version == FORMAT and type(state) == "table" then return state end
  local is_newer = is_readable and type(state) == "table" and type(version) == "number"
  return nil, { key = key, format = is_newer and version or 0 }
end

local function run(kind, name, is_group, all_rules, argument, first_key)
  loaded[kind] = loaded[kind] or MACHINES[kind]()
  local machine, books = loaded[kind], {}
  for index, rules in ipairs(all_rules) do
    local state, problem = load(machine, KEYS[first_key + index])
    if problem then return problem end
    books[index] = { state, rules, cmsgpack.pack(FORMAT, state) }
  end
  if name == "peek" then return { books[1][1], now } end
  local reply = machine[name](is_group and books or books[1][1], now, all_rules[1], argument)
  for index, book in ipairs(books) do
    local key, state, rules, before = KEYS[first_key + index], unpack(book)
    local after = cmsgpack.pack(FORMAT, state)
    if after ~= before then
      expiries[key] = machine.keep_until(state, now, rules)
      changed[key] = expiries[key] > now and after
    end
  end
  return reply == nil and NULL or reply
end

local replies, first_key = {}, 1
for index = 2, #ARGV do
  local kind, name, is_group, all_rules, argument = unpack(cjson.decode(ARGV[index]))
  local has_run, reply = pcall(run, kind, name, is_group, all_rules, argument, first_key)
  replies[index - 1] = to_json(not has_run and { error = tostring(reply) } or reply)
  first_key = first_key + #all_rules
end
replies = "[" .. table.concat(replies, ",") .. "]"

-- A server that is full or read-only refuses the first write, so nothing is half done.
if next(changed) then leave_receipt(replies) end
for key, state in pairs(changed) do
  if not state then
    redis.call("DEL", key)
  elseif expiries[key] >= NEVER then
    redis.call("SET", key, state)
  else
    redis.call("SET", key, state, "PXAT", string.format("%d", math.ceil(expiries[key] * 1000)))
  end
end
return replies
