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

function Ledger.fresh()
  return { used = { 0, 0, 0, 0, 0, 0 }, alerted = { -1, -1, -1, -1, -1, -1 }, since = 0, ends = 0 }
end

function Ledger.reset(self, now)
  local fresh = Ledger.fresh()
  self.used, self.alerted, self.since, self.ends = fresh.used, fresh.alerted, now, 0
end

local function begin(self, now, rules)
  Ledger.reset(self, now)
  if rules.period > 0 then
    local periods = math.floor((now - math.fmod(now, rules.period)) / rules.period + 0.5)
    self.ends = (periods + 1) * rules.period
  else
    self.ends = rules.idle > 0 and now + rules.idle or FOREVER
  end
end

-- The rules give false for the limits and marks that are unlimited.
local function reaches(amount, bound)
  return bound and compare(amount, bound) >= 0
end

local function add_alerts(self, rules, notices)
  for resource, used in ipairs(self.used) do
    local mark = rules.marks[resource]
    if used ~= 0 and reaches(used, mark) and compare(self.alerted[resource], mark) ~= 0 then
      self.alerted[resource] = mark
      notices[#notices + 1] = { resource - 1, used, true }
    end
  end
  return notices
end

local function add_above_zero(self, resource, amount)
  local total = add(self.used[resource], amount)
  self.used[resource] = compare(total, 0) > 0 and total or 0
end

function Ledger.charge(self, now, rules, order)
  local entries, is_near_a_limit, passed = order[1], false, {}
  if now >= self.ends then
    begin(self, now, rules)
  elseif rules.idle > 0 and rules.period == 0 then
    self.ends = now + rules.idle
  end
  local used = self.used
  for _, entry in ipairs(entries) do
    local resource = entry[1] + 1
    local total, limit = add(used[resource], entry[2]), rules.limits[resource]
    if reaches(total, rules.marks[resource]) then
      is_near_a_limit = true
      if compare(total, limit) > 0 then passed[#passed + 1] = { entry[1], used[resource], false } end
    end
  end
  if #passed > 0 and rules.enforced then return { true, passed } end
  for _, entry in ipairs(entries) do used[entry[1] + 1] = add(used[entry[1] + 1], entry[2]) end
  if is_near_a_limit and order[2] then add_alerts(self, rules, passed) end
  if #passed > 0 then return { false, passed } end
end

function Ledger.count(self, now, rules, order)
  if now < self.ends then Ledger.charge(self, now, rules, order) end
end

function Ledger.open(self, now, rules, entries)
  if now >= self.ends then Ledger.charge(self, now, rules, { entries, false }) end
end

function Ledger.correct(self, now, rules, order)
  local differences, charged_at = unpack(order)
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

local function negated(amount)
  if type(amount) == "number" then return -amount end
  return add({ -amount[1] - 1, LIMB - 1 - amount[2], LIMB - 1 - amount[3] }, 1)
end

function Ledger.cancel(self, _, _, order)
  local entries, charged_at, alerted = unpack(order)
  if charged_at < self.since then return end
  for _, entry in ipairs(entries) do add_above_zero(self, entry[1] + 1, negated(entry[2])) end
  for _, resource in ipairs(alerted) do self.alerted[resource + 1] = -1 end
end

function Ledger.refuses(statement) return statement[1] end

function Ledger.take_back(self, now, rules, order, statement)
  local alerted = {}
  for _, notice in ipairs(statement and statement[2] or {}) do
    if notice[3] then alerted[#alerted + 1] = notice[1] end
  end
  Ledger.cancel(self, now, rules, { order[1], now, alerted })
end

function Ledger.read(self, now)
  return now < self.ends and self.used or {}
end

function Ledger.keep_until(self)
  return self.ends
end

return Ledger
