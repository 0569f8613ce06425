-- Runs a batch of operations, unless its sender has given up on it.
-- KEYS: the sender's receipt, then the states of each request in turn.
-- ARGV: the batch's number, then the requests. With no requests, it recalls that batch.
-- It returns JSON: the time in seconds and microseconds, then each request's places and replies.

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

-- Each state is read once in a batch, and written once at its end.
local machines, books = {}, {}

local function open(kind, key)
  local machine, state = machines[kind] or machine_of(kind), nil
  machines[kind] = machine
  local stored = redis.pcall("GET", key)
  if stored then
    local is_readable, version
    is_readable, version, state = pcall(cmsgpack.unpack, stored)
    if not (is_readable and version == FORMAT and type(state) == "table") then
      local is_newer = is_readable and type(state) == "table" and type(version) == "number"
      return nil, { key = key, format = is_newer and version or 0 }
    end
  end
  state = state or machine.fresh()
  books[key] = { machine = machine, state = state, before = cmsgpack.pack(FORMAT, state) }
  return books[key]
end

-- A request is a mode and then steps, as in `algorithms/steps.py`. A step is its machine's kind,
-- operation, rules and argument, and whether it can refuse.
local function run(request, keys_before, now)
  local mode, opened, replies, admitted = request[1], {}, {}, 0
  for place = 1, #request - 1 do
    local key, problem = KEYS[keys_before + place], nil
    opened[place] = books[key]
    if not opened[place] then opened[place], problem = open(request[place + 1][1], key) end
    if problem then return to_json(problem) end
  end
  local text = ""
  for place, book in ipairs(opened) do
    local step, reply = request[place + 1], book.state
    if step[2] ~= "peek" then
      book.rules = step[3]
      reply = book.machine[step[2]](book.state, now, step[3], step[4])
    end
    if reply ~= nil then
      replies[place], text = reply, text .. "," .. (place - 1) .. "," .. to_json(reply)
      if mode ~= "apply" and step[5] and book.machine.refuses(reply) then break end
    end
    admitted = place
  end
  for place = 1, (mode == "check" or admitted < #opened) and admitted or 0 do
    local book, step, reply = opened[place], request[place + 1], replies[place]
    if reply == nil or not book.machine.refuses(reply) then
      book.machine.take_back(book.state, now, step[3], step[4], reply)
    end
  end
  return "[" .. string.sub(text, 2) .. "]"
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
local replies, keys_before = { time[1], time[2] }, 1
for index = 2, #ARGV do
  local request = cjson.decode(ARGV[index])
  local has_run, reply = pcall(run, request, keys_before, now)
  replies[index + 1] = has_run and reply or to_json({ error = tostring(reply) })
  keys_before = keys_before + #request - 1
end
replies = "[" .. table.concat(replies, ",") .. "]"

local has_receipt = false
for key, book in pairs(books) do
  local after = cmsgpack.pack(FORMAT, book.state)
  if after ~= book.before then
    -- A server that is full or read-only refuses the first write, so nothing is half done.
    has_receipt = has_receipt or leave_receipt(number, replies)
    local expires = book.machine.keep_until(book.state, now, book.rules)
    if expires <= now then
      redis.call("DEL", key)
    elseif expires >= NEVER then
      redis.call("SET", key, after)
    else
      redis.call("SET", key, after, "PXAT", string.format("%d", math.ceil(expires * 1000)))
    end
  end
end
return replies
