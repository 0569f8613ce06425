local Buckets = {}

function Buckets.fresh()
  return { used = { 0, 0, 0, 0 }, updated = 0 }
end

local function put_back(self, rates, demand)
  for _, rate in ipairs(rates) do
    local bucket = rate[1] + 1
    self.used[bucket] = math.max(0, self.used[bucket] - demand[bucket])
  end
end

function Buckets.take(self, now, rates, demand)
  local elapsed, wait = math.max(0, now - self.updated), 0
  self.updated = now
  for _, rate in ipairs(rates) do
    local bucket, size, refill = rate[1] + 1, rate[2], rate[3]
    local level = math.max(0, self.used[bucket] - elapsed * refill) + demand[bucket]
    self.used[bucket] = level
    if level > size + SLACK and demand[bucket] ~= 0 then
      wait = math.max(wait, (level - size) / refill)
    end
  end
  if wait > 0 then
    put_back(self, rates, demand)
    return wait
  end
end

function Buckets.wait_for(self, now, rates, demand)
  local wait = Buckets.take(self, now, rates, demand)
  if not wait then put_back(self, rates, demand) end
  return wait or 0
end

function Buckets.give_back(self, now, rates, demand)
  Buckets.take(self, now, rates, { 0, 0, 0, 0 })
  put_back(self, rates, demand)
end

function Buckets.reset(self)
  self.used = { 0, 0, 0, 0 }
end

function Buckets.keep_until(self, _, rates)
  local longest = 0
  for _, rate in ipairs(rates) do
    longest = math.max(longest, self.used[rate[1] + 1] / rate[3])
  end
  return self.updated + longest
end

function Buckets.refuses() return true end

Buckets.take_back = Buckets.give_back

return Buckets
