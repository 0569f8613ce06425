-- Runs a batch of operations, unless its sender has given up on it.
-- KEYS: the sender's receipt, the store's mark, the index of expiries, then each request's states.
-- ARGV: the header below, then the requests. With no requests, it recalls that batch.
-- It returns JSON: the time in seconds and microseconds, what `transport.py` calls the news, then
-- each request's places and replies.
local number, is_checkup, seen_at, written, written_at = struct.unpack("<dBddd", ARGV[1])
local known_id = string.sub(ARGV[1], 34)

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
local machines, books, bytes, found, has_exact = {}, {}, 0, nil, false

local function open(kind, key, stored)
  local machine, state = machines[kind] or machine_of(kind), nil
  machines[kind] = machine
  stored = stored or redis.pcall("GET", key)
  if stored then
    local is_readable, version
    bytes = bytes + #stored
    is_readable, version, state = pcall(cmsgpack.unpack, stored)
    if not (is_readable and version == FORMAT and type(state) == "table") then
      local is_newer = is_readable and type(state) == "table" and type(version) == "number"
      return nil, { key = key, format = is_newer and version or 0 }
    end
  end
  state = state or machine.fresh()
  local is_exact = IS_EXACT
  has_exact = has_exact or is_exact
  books[key] = {
    machine = machine, state = state, stored = stored, is_exact = is_exact, rules = false,
    expiry = is_exact and stored and machine.keep_until(state, 0), is_spent = false, after = false,
  }
  return books[key]
end

-- A request is a mode, whether it relies on history, and steps, as in `algorithms/steps.py`.
-- A step is its machine's kind, operation, rules and argument, and whether it can refuse.
local function run(request, keys_before, now)
  local mode, opened, replies, admitted = request[1], {}, {}, 0
  for place = 1, #request - 2 do
    local key, problem = KEYS[keys_before + place], nil
    local step, stored = request[place + 2], found[keys_before + place]
    opened[place] = books[key]
    if not opened[place] then
      -- A breaker with no history admits without a word, which is not worth loading it for.
      local is_mute = stored == false and step[2] == "admit" and step[3].failure_rate == NULL
      opened[place] = false
      if not is_mute then opened[place], problem = open(step[1], key, stored) end
    end
    if problem then return to_json(problem) end
  end
  local text = ""
  for place = 1, #opened do
    local book, step, reply = opened[place], request[place + 2], nil
    if step[2] == "peek" then
      reply = book.machine.peek and book.machine.peek(book.state) or book.state
    elseif book then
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
    local book, step, reply = opened[place], request[place + 2], replies[place]
    if book and (reply == nil or not book.machine.refuses(reply)) then
      book.machine.take_back(book.state, now, step[3], step[4], reply)
    end
  end
  for place = 1, mode == "admit" and admitted == #opened and admitted or 0 do
    local step = request[place + 2]
    if not replies[place] and (step[2] == "take" or step[2] == "charge") then
      opened[place].is_spent = true
    end
  end
  if text == "" then return "[]" end
  return "[" .. string.sub(text, 2) .. "]"
end

-- The states of a lone request come along. Those of many could be too large to read at once.
found = redis.call("MGET", unpack(KEYS, 1, #ARGV == 2 and #KEYS or 2))
local latest, latest_replies, receipt_expires = cmsgpack.unpack(found[1] or "")
if latest and latest >= number then return latest == number and latest_replies or "null" end

local time = redis.call("TIME")
local now = time[1] + time[2] / 1e6

-- What must be exact has no time to live, which would let a volatile-* policy evict it. It is
-- listed in an index instead, and swept.
local function sweep(second)
  local due = redis.call("ZRANGEBYSCORE", KEYS[3], "-inf", second, "LIMIT", "0", "500")
  for _, key in ipairs(due) do
    -- One with a time to live has since been written by an older version.
    if redis.call("PTTL", key) == -1 then redis.call("DEL", key) end
  end
  if #due > 0 then redis.call("ZREM", KEYS[3], unpack(due)) end
end

local function leave_receipt(replies)
  if (receipt_expires or 0) < now + RECALL_LIMIT then
    receipt_expires = math.ceil(now + RECALL_LIMIT) + 600
    redis.call("ZADD", KEYS[3], receipt_expires, KEYS[1])
  end
  redis.call("SET", KEYS[1], cmsgpack.pack(number, replies, receipt_expires))
  return replies
end

-- As in `history.py`. It comes before any new receipt, which would hide a roll-back.
local id, accepted_at, is_lost = "", 0, false
if found[2] then id, accepted_at, is_lost = cmsgpack.unpack(found[2]) end
if known_id ~= "" and not is_lost and accepted_at <= seen_at then
  is_lost = id ~= known_id or ((latest or 0) < written and now < written_at + RECALL_LIMIT)
  if is_lost then redis.call("SET", KEYS[2], cmsgpack.pack(id, accepted_at, true)) end
end

-- The batch may still be on its way. This receipt stops it if it arrives.
if #ARGV == 1 then return leave_receipt("null") end

local unfit, replicas = false, -1
if is_checkup == 1 then
  sweep(time[1])
  local memory = redis.pcall("INFO", "memory")
  if type(memory) == "string" then
    local has_limit = not string.find(memory, "\nmaxmemory:0\r", 1, true)
    unfit = has_limit and string.match(memory, "maxmemory_policy:(allkeys%S*)")
    replicas = tonumber(string.match(redis.call("INFO", "replication"), "connected_slaves:(%d+)") or 0)
  else
    unfit = "unknown"
  end
end

local replies, keys_before, has_new_mark = "", 3, false
for index = 2, #ARGV do
  local request, reply = cjson.decode(ARGV[index]), nil
  if request[1] == "accept" then accepted_at, is_lost, has_new_mark = now, false, true end
  if request[2] and (unfit or is_lost) then
    reply = to_json({ policy = unfit or false })
  else
    local has_run, outcome = pcall(run, request, keys_before, now)
    reply = has_run and outcome or to_json({ error = tostring(outcome) })
  end
  replies, keys_before = replies .. "," .. reply, keys_before + #request - 2
  if bytes + #replies > BATCH_BYTES then break end
end

-- A server that is full or read-only refuses the first write, and the index comes before the
-- receipt and the states, so nothing is half done.
local has_writes, has_exact_writes, has_indexed = has_new_mark, false, false
for key, book in pairs(books) do
  local after = cmsgpack.pack(FORMAT, book.state)
  -- Packing may order the fields anew, so a difference is confirmed unless something was spent.
  if after ~= book.stored and (book.is_spent or after ~= cmsgpack.pack(
    FORMAT, book.stored and select(2, cmsgpack.unpack(book.stored)) or book.machine.fresh()
  )) then
    local expires = book.machine.keep_until(book.state, now, book.rules)
    book.after, has_writes = after, true
    has_exact_writes = has_exact_writes or book.is_exact
    -- At a checkup too, for a state that an older version wrote and did not list.
    if book.is_exact and (expires ~= book.expiry or is_checkup == 1) then
      if expires > now and expires < NEVER then
        redis.call("ZADD", KEYS[3], math.ceil(expires), key)
        has_indexed = true
      else
        book.is_unlisted = true
      end
    end
    book.expiry = expires
  end
end
if has_new_mark or (has_exact_writes and id == "") then
  id = redis.sha1hex(KEYS[1] .. ARGV[1])
  redis.call("SET", KEYS[2], cmsgpack.pack(id, accepted_at, is_lost))
end

local news = has_exact_writes and ",true" or ",false"
local is_new_to_sender = id ~= known_id and (has_exact or known_id ~= "")
if is_checkup == 1 or is_lost or is_new_to_sender then
  news = "," .. to_json({ has_exact_writes, replicas, not unfit, id, accepted_at, is_lost })
end
replies = "[" .. time[1] .. "," .. time[2] .. news .. replies .. "]"
if not has_writes then return replies end

leave_receipt(replies)
for key, book in pairs(books) do
  local expires = book.after and book.expiry
  if book.is_unlisted then redis.call("ZREM", KEYS[3], key) end
  if expires and expires <= now then
    redis.call("DEL", key)
  elseif expires and (book.is_exact or expires >= NEVER) then
    redis.call("SET", key, book.after)
  elseif expires then
    redis.call("SET", key, book.after, "PXAT", string.format("%d", math.ceil(expires * 1000)))
  end
end
if has_indexed then sweep(time[1]) end
return replies
