-- What a plain admission needs. Redis makes every function anew in each run, so the others are in
-- `slices.lua`, which is loaded when one of them is asked for.
local Buckets = { take = false, keep_until = false }

function Buckets.take(self, now, rates, demand)
  local used, filed, is_tight = self.used, self.filed, now >= (self.file_at or 0)
  for index = 1, #rates do
    local rate = rates[index]
    local bucket = rate[1] + 1
    local level = used[bucket] or 0
    if rate[3] ~= 0 and now > self.updated then
      level = math.max(0, level - (now - self.updated) * rate[3])
    end
    level = level + demand[bucket]
    used[bucket] = level
    is_tight = is_tight or level > rate[2] or level - (filed[bucket] or 0) > rate[5]
  end
  if is_tight then return Buckets.take_with_care(self, now, rates, demand) end
  self.updated = now
end

function Buckets.keep_until(self, _, rates)
  local longest = 0
  for index = 1, #rates do
    local rate = rates[index]
    local used = self.used[rate[1] + 1]
    local lasts = rate[3] ~= 0 and used / rate[3] or rate[4]
    if used ~= 0 and lasts > longest then longest = lasts end
  end
  return self.updated + longest
end

return setmetatable(Buckets, {
  __index = function(self, name)
    return setmetatable(self, { __index = machine_of("slices") })[name]
  end,
})
