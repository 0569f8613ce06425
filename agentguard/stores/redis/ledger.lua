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

-- The rules leave out the limits and marks that are unlimited.
local unlimited = UNLIMITED
local function bound(bounds, resource)
  return bounds[resource] or unlimited
end

local function add_alerts(books, notices)
  for book, pair in ipairs(books) do
    local ledger, rules = unpack(pair)
    for resource, used in ipairs(ledger.used) do
      local mark = bound(rules.marks, resource)
      local is_reached = used ~= 0 and compare(used, mark) >= 0
      if is_reached and compare(ledger.alerted[resource], mark) ~= 0 then
        ledger.alerted[resource] = mark
        notices[#notices + 1] = { book - 1, resource - 1, used, true }
      end
    end
  end
  return notices
end

function Ledger.charge(books, now, _, order)
  local entries, is_final = unpack(order)
  local near_a_limit, passed, refusals = false, {}, {}
  for book, pair in ipairs(books) do
    local ledger, rules = unpack(pair)
    if now >= ledger.ends then
      begin(ledger, now, rules)
    elseif rules.idle > 0 and rules.period == 0 then
      ledger.ends = now + rules.idle
    end
    for _, entry in ipairs(entries) do
      local resource = entry[1] + 1
      local total = add(ledger.used[resource], entry[2])
      near_a_limit = near_a_limit or compare(total, bound(rules.marks, resource)) >= 0
      if compare(total, bound(rules.limits, resource)) > 0 then
        passed[#passed + 1] = { book - 1, entry[1], ledger.used[resource], false }
        if rules.enforced then refusals[#refusals + 1] = passed[#passed] end
      end
    end
  end
  if #refusals > 0 then return { NULL, refusals } end
  for _, pair in ipairs(books) do
    local used = pair[1].used
    for _, entry in ipairs(entries) do used[entry[1] + 1] = add(used[entry[1] + 1], entry[2]) end
  end
  return { now, near_a_limit and is_final and add_alerts(books, passed) or passed }
end

function Ledger.correct(books, now, _, order)
  local differences, charged_at = unpack(order)
  for _, pair in ipairs(books) do
    local ledger, rules = unpack(pair)
    if now >= ledger.ends then begin(ledger, now, rules) end
    for _, entry in ipairs(differences) do
      local resource, amount = entry[1] + 1, entry[2]
      if compare(amount, 0) > 0 or charged_at >= ledger.since then
        local total = add(ledger.used[resource], amount)
        ledger.used[resource] = compare(total, 0) > 0 and total or 0
      end
    end
  end
  return add_alerts(books, {})
end

function Ledger.read(self, now)
  return now < self.ends and self.used or {}
end

function Ledger.keep_until(self)
  return self.ends
end

return Ledger
