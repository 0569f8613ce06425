local Ledger = {}

-- Lua counts exactly only to 2^53, which is $9,007. An amount beyond LIMB either way is a list of
-- three digits in that base, highest first; only the highest may be negative.
local function digits(amount)
  if type(amount) == "table" then return amount[1], amount[2], amount[3] end
  if amount < 0 then return -1, LIMB - 1, LIMB + amount end
  return 0, 0, amount
end

local function add(a, b)
  if type(a) == "number" and type(b) == "number" and math.abs(a + b) < LIMB then return a + b end
  local a1, a2, a3 = digits(a)
  local b1, b2, b3 = digits(b)
  local high, middle, low = a1 + b1, a2 + b2, a3 + b3
  if low >= LIMB then low, middle = low - LIMB, middle + 1 end
  if middle >= LIMB then middle, high = middle - LIMB, high + 1 end
  return high == 0 and middle == 0 and low or { high, middle, low }
end

-- The sign of a - b.
local function compare(a, b)
  if type(a) == "number" and type(b) == "number" then return a - b end
  local a1, a2, a3 = digits(a)
  local b1, b2, b3 = digits(b)
  return a1 ~= b1 and a1 - b1 or a2 ~= b2 and a2 - b2 or a3 - b3
end

local function negated(amount)
  if type(amount) == "number" then return -amount end
  return add({ -amount[1] - 1, LIMB - 1 - amount[2], LIMB - 1 - amount[3] }, 1)
end

local function above_zero(amount) return compare(amount, 0) > 0 and amount or 0 end

-- `credit`, `held` and `bounds` are nil until they are needed, as in states that older versions wrote.
function Ledger.fresh()
  return { used = { 0, 0, 0, 0, 0, 0 }, alerted = { -1, -1, -1, -1, -1, -1 }, since = 0, ends = 0 }
end

function Ledger.reset(self, now)
  local fresh = Ledger.fresh()
  self.used, self.alerted, self.since, self.ends = fresh.used, fresh.alerted, now, 0
  self.credit, self.held, self.bounds = nil, nil, nil
end

-- Redis knows no time zones, so a calendar comes as the spans of the periods around this time.
local function end_after(calendar, now)
  for _, span in ipairs(calendar) do
    if span[1] <= now and now < span[2] then return span[2] end
  end
  error("the clocks of Redis and of this machine are days apart, so the budget's period is unknown")
end

local function begin(self, now, rules)
  local ends = rules.idle > 0 and now + rules.idle or FOREVER
  if rules.calendar then
    ends = end_after(rules.calendar, now)
  elseif rules.period > 0 then
    ends = (math.floor((now - math.fmod(now, rules.period)) / rules.period + 0.5) + 1) * rules.period
  end
  Ledger.reset(self, now)
  self.ends, self.bounds = ends, rules.bounds
end

local function credit_for(self, resource) return resource == 1 and self.credit or 0 end

local function window_of(time) return math.floor(time / 600) end -- HOLD_WINDOW

local function reserved(self, now, resource)
  local total = 0
  for _, row in ipairs(self.held or {}) do
    if row[1] >= window_of(now) - 1 then total = add(total, row[resource + 1]) end
  end
  return total
end

local function hold(self, now, entries)
  local window, held = window_of(now), self.held or {}
  if #held == 0 or held[#held][1] ~= window then
    self.held = {}
    for _, row in ipairs(held) do
      if row[1] >= window - 1 then table.insert(self.held, row) end
    end
    table.insert(self.held, { window, 0, 0, 0, 0, 0, 0 })
  end
  local row = self.held[#self.held]
  for _, entry in ipairs(entries) do
    local is_a_count = entry[1] == 1 or entry[1] == 2
    if not is_a_count then row[entry[1] + 2] = add(row[entry[1] + 2], entry[2]) end
  end
end

local function let_go(self, entries, charged_at)
  for _, row in ipairs(charged_at >= self.since and self.held or {}) do
    if row[1] == window_of(charged_at) then
      for _, entry in ipairs(entries) do
        row[entry[1] + 2] = above_zero(add(row[entry[1] + 2], negated(entry[2])))
      end
      return
    end
  end
end

-- The rules give false for the limits and marks that are unlimited.
local function reaches(amount, bound)
  return bound and compare(amount, bound) >= 0
end

local function add_alerts(self, rules, notices)
  for resource, used in ipairs(self.used) do
    local credit = credit_for(self, resource)
    local mark = rules.marks[resource] and add(rules.marks[resource], credit)
    if used ~= 0 and reaches(used, mark) and compare(self.alerted[resource], mark) ~= 0 then
      self.alerted[resource] = mark
      notices[#notices + 1] = { resource - 1, used, true, 0, credit }
    end
  end
  return notices
end

local function add_above_zero(self, resource, amount)
  self.used[resource] = above_zero(add(self.used[resource], amount))
end

function Ledger.charge(self, now, rules, order)
  local entries, is_near_a_limit, passed = order[1], false, {}
  if now >= self.ends then
    begin(self, now, rules)
  elseif rules.idle > 0 and rules.period == 0 and not rules.calendar then
    self.ends = now + rules.idle
  end
  self.bounds = rules.bounds
  local used = self.used
  for _, entry in ipairs(entries) do
    local resource = entry[1] + 1
    local total, limit = add(used[resource], entry[2]), rules.limits[resource]
    if reaches(total, rules.marks[resource]) then
      is_near_a_limit = true
      local credit = credit_for(self, resource)
      if compare(total, add(limit, credit)) > 0 then
        passed[#passed + 1] = { entry[1], used[resource], false, reserved(self, now, resource), credit }
      end
    end
  end
  if #passed > 0 and rules.enforced then return { true, passed } end
  for _, entry in ipairs(entries) do used[entry[1] + 1] = add(used[entry[1] + 1], entry[2]) end
  if is_near_a_limit and order[2] then add_alerts(self, rules, passed) end
  if not order[2] then hold(self, now, entries) end
  if #passed > 0 then return { false, passed } end
end

function Ledger.count(self, now, rules, order)
  if now < self.ends then Ledger.charge(self, now, rules, order) end
end

function Ledger.open(self, now, rules, entries)
  if now >= self.ends then
    Ledger.charge(self, now, rules, { entries, false })
    self.held = nil
  end
end

function Ledger.amend(self, now, _, order)
  if now < self.ends then
    self.used[1], self.credit = add(self.used[1], order[1]), add(self.credit or 0, order[2])
  end
  return now < self.ends
end

function Ledger.adjust(self, now, rules, order)
  Ledger.charge(self, now, rules, { {}, true })
  Ledger.amend(self, now, rules, order)
end

function Ledger.correct(self, now, rules, order)
  local differences, charged_at, reservation = unpack(order)
  let_go(self, reservation or {}, charged_at)
  for _, entry in ipairs(differences) do
    if now >= self.ends and compare(entry[2], 0) > 0 then begin(self, now, rules) end
  end
  for _, entry in ipairs(differences) do
    if compare(entry[2], 0) > 0 or charged_at >= self.since then
      add_above_zero(self, entry[1] + 1, entry[2])
    end
  end
  return now < self.ends and add_alerts(self, rules, {}) or {}
end

function Ledger.cancel(self, _, _, order)
  local entries, charged_at, alerted = unpack(order)
  if charged_at < self.since then return end
  for _, entry in ipairs(entries) do add_above_zero(self, entry[1] + 1, negated(entry[2])) end
  for _, resource in ipairs(alerted) do self.alerted[resource + 1] = -1 end
end

function Ledger.release(self, now, rules, order)
  let_go(self, order[1], order[2])
  Ledger.cancel(self, now, rules, order)
end

function Ledger.refuses(statement) return statement[1] end

function Ledger.take_back(self, now, rules, order, statement)
  local alerted = {}
  for _, notice in ipairs(statement and statement[2] or {}) do
    if notice[3] then alerted[#alerted + 1] = notice[1] end
  end
  local undo = order[2] and Ledger.cancel or Ledger.release
  undo(self, now, rules, { order[1], now, alerted })
end

function Ledger.read(self, now)
  return now < self.ends and self.used or {}
end

function Ledger.net(self, now)
  if now >= self.ends then return {} end
  return { add(self.used[1], negated(self.credit or 0)), unpack(self.used, 2) }
end

function Ledger.keep_until(self)
  return self.ends
end

return Ledger
