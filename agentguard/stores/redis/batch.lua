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

local function load(machine, key, stored)
  if stored == nil then stored = redis.pcall("GET", key) end
  if not stored then return machine.fresh() end
  local is_readable, version, state = pcall(cmsgpack.unpack, stored)
  if is_readable and version == FORMAT and type(state) == "table" then return state end
  local is_newer = is_readable and type(state) == "table" and type(version) == "number"
  return nil, { key = key, format = is_newer and version or 0 }
end

-- It writes nothing itself: `changed` gets the new state, or false to delete it.
local function save(machine, book, now, changed, expiries)
  local state, rules, key, before = unpack(book)
  local after = cmsgpack.pack(FORMAT, state)
  if after ~= before then
    expiries[key] = machine.keep_until(state, now, rules)
    changed[key] = expiries[key] > now and after
  end
end

-- Slots grow with their holders, so they stay unpacked in `open_slots` until the batch ends.
local function run(machine, request, first_key, now, changed, expiries, open_slots)
  local name, is_group, all_rules, argument = request[2], request[3], request[4], request[5]
  local books = {}
  for index = 1, #all_rules do
    local key = KEYS[first_key + index]
    books[index] = open_slots[key]
    if not books[index] then
      local state, problem = load(machine, key, changed[key])
      if problem then return problem end
      books[index] = { state, all_rules[index], key, cmsgpack.pack(FORMAT, state) }
    end
  end
  if name == "peek" then return { books[1][1], now } end
  local reply = machine[name](is_group and books or books[1][1], now, all_rules[1], argument)
  if request[1] == "slots" then
    open_slots[books[1][3]] = books[1]
  else
    for index = 1, #books do save(machine, books[index], now, changed, expiries) end
  end
  return reply == nil and NULL or reply
end

local function leave_receipt(number, replies)
  redis.call("SET", KEYS[1], cmsgpack.pack(number, replies), "EX", RECEIPT_SECONDS)
  return replies
end

local number = tonumber(ARGV[1])
local latest, latest_replies = cmsgpack.unpack(redis.call("GET", KEYS[1]) or "")
if latest and latest >= number then return latest == number and latest_replies or "null" end
-- The batch may still be on its way. This receipt stops it if it arrives.
if #ARGV == 1 then return leave_receipt(number, "null") end

local time = redis.call("TIME")
local now = time[1] + time[2] / 1e6
local changed, expiries, open_slots, replies = {}, {}, {}, {}
local first_key, kind, machine = 1, nil, nil
for index = 2, #ARGV do
  local request = cjson.decode(ARGV[index])
  if request[1] ~= kind then kind, machine = request[1], machine_of(request[1]) end
  local has_run, reply = pcall(run, machine, request, first_key, now, changed, expiries, open_slots)
  replies[index - 1] = to_json(not has_run and { error = tostring(reply) } or reply)
  first_key = first_key + #request[4]
end
for _, book in pairs(open_slots) do save(machine_of("slots"), book, now, changed, expiries) end
replies = "[" .. table.concat(replies, ",") .. "]"

-- A server that is full or read-only refuses the first write, so nothing is half done.
if next(changed) then leave_receipt(number, replies) end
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
