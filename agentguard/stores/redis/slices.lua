-- The rest of `buckets.lua`. A window's slices are one string of doubles, which is quick to load.
local Buckets = {}

function Buckets.fresh()
  return { used = { 0, 0, 0, 0, 0 }, updated = 0 }
end

-- The first release stored only `used`, for four buckets, and `updated`.
local function complete(self)
  self.used[5], self.file_at = self.used[5] or 0, self.file_at or 0
  self.slices, self.filed = self.slices or {}, self.filed or {}
end

local function unfile(self, bucket, amount, earliest)
  local slices, kept, at = self.slices[bucket], {}, 1
  while amount > 0 and at < #slices do
    local due, held = struct.unpack("<dd", slices, at)
    local part = due >= earliest and math.min(amount, held) or 0
    amount, self.filed[bucket], at = amount - part, self.filed[bucket] - part, at + 16
    if held > part then kept[#kept + 1] = struct.pack("<dd", due, held - part) end
  end
  self.slices[bucket] = table.concat(kept) .. string.sub(slices, at)
end

local function file(self, now, rates)
  self.file_at = FOREVER
  for _, rate in ipairs(rates) do
    local bucket, period, filed = rate[1] + 1, rate[4], self.filed
    if rate[3] ~= 0 or not filed[bucket] then self.slices[bucket], filed[bucket] = "", 0 end
    if rate[3] == 0 then
      local width = period / SLICES_IN_A_PERIOD
      self.file_at = math.min(self.file_at, (math.floor(now / width) + 1) * width)
      local amount, due = self.used[bucket] - filed[bucket], self.updated + period
      if amount < 0 then unfile(self, bucket, -amount, 0) end
      local slices, at = self.slices[bucket], 1
      if amount > 0 then
        filed[bucket] = filed[bucket] + amount
        if slices ~= "" then
          local last_due, last = struct.unpack("<dd", slices, #slices - 15)
          if math.floor(last_due / width) >= math.floor(due / width) and last + amount <= rate[5] then
            slices, amount, due = string.sub(slices, 1, -17), amount + last, math.max(due, last_due)
          end
        end
        slices = slices .. struct.pack("<dd", due, amount)
      end
      while at < #slices do
        due, amount = struct.unpack("<dd", slices, at)
        if due > now + SLACK then break end
        filed[bucket], at = filed[bucket] - amount, at + 16
      end
      slices = string.sub(slices, at)
      if slices == "" then
        filed[bucket] = 0
      elseif due > now + period then
        slices = struct.pack("<dd", now + period, filed[bucket])
      end
      self.slices[bucket], self.used[bucket] = slices, filed[bucket]
    end
  end
  self.updated = now
end

local function wait(self, now, rates, demand)
  local longest = 0
  for _, rate in ipairs(rates) do
    local bucket, size = rate[1] + 1, rate[2]
    local lack = self.used[bucket] + demand[bucket] - size
    if lack > SLACK and demand[bucket] ~= 0 then
      if rate[3] ~= 0 then
        longest = math.max(longest, lack / rate[3])
      else
        local rounds, slices, due = math.ceil(demand[bucket] / size) - 1, self.slices[bucket], now
        lack = lack - rounds * size
        for at = 1, #slices, 16 do
          if lack <= SLACK then break end
          local own_due, amount = struct.unpack("<dd", slices, at)
          due, lack = math.max(due, own_due), lack - amount
        end
        longest = math.max(longest, due - now + rounds * rate[4])
      end
    end
  end
  return longest
end

local function catch_up(self, now, rates)
  complete(self)
  local elapsed = math.max(0, now - self.updated)
  for _, rate in ipairs(rates) do
    self.used[rate[1] + 1] = math.max(0, self.used[rate[1] + 1] - elapsed * rate[3])
  end
  file(self, now, rates)
end

function Buckets.take_with_care(self, now, rates, demand)
  complete(self)
  local used = self.used
  for _, rate in ipairs(rates) do
    used[rate[1] + 1] = math.max(0, used[rate[1] + 1] - demand[rate[1] + 1])
  end
  file(self, now, rates)
  local seconds = wait(self, now, rates, demand)
  if seconds ~= 0 then return seconds end
  for _, rate in ipairs(rates) do used[rate[1] + 1] = used[rate[1] + 1] + demand[rate[1] + 1] end
end

function Buckets.wait_for(self, now, rates, demand)
  catch_up(self, now, rates)
  return wait(self, now, rates, demand)
end

function Buckets.give_back(self, now, rates, order)
  catch_up(self, now, rates)
  for _, rate in ipairs(rates) do
    local bucket, due = rate[1] + 1, math.min(order[2], now) + rate[4]
    local amount = order[1][bucket]
    if rate[3] ~= 0 or amount <= 0 then
      self.used[bucket] = math.max(0, self.used[bucket] - amount)
    elseif due > now then
      unfile(self, bucket, amount, due - CLOCK_ERROR)
      self.used[bucket] = self.filed[bucket]
    end
  end
end

function Buckets.reset(self)
  for name in pairs(self) do self[name] = 0 end
  self.used, self.slices, self.filed = { 0, 0, 0, 0, 0 }, nil, nil
end

function Buckets.refuses() return true end

function Buckets.take_back(self, now, rates, demand)
  Buckets.give_back(self, now, rates, { demand, now })
end

function Buckets.peek(self)
  local shown = cmsgpack.unpack(cmsgpack.pack(self))
  complete(shown)
  for bucket = 1, 5 do
    local slices, numbers = shown.slices[bucket] or "", {}
    for at = 1, #slices, 8 do numbers[#numbers + 1] = (struct.unpack("<d", slices, at)) end
    shown.slices[bucket], shown.filed[bucket] = numbers, shown.filed[bucket] or 0
  end
  return shown
end

return Buckets
