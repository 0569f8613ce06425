local Slots = {}

function Slots.fresh()
  return { leases = {} }
end

local function count(self)
  local holders = 0
  for _ in pairs(self.leases) do holders = holders + 1 end
  return holders
end

function Slots.read(self, now)
  for id, ends in pairs(self.leases) do
    if ends <= now then self.leases[id] = nil end
  end
  return count(self)
end

function Slots.acquire(self, now, size, holder)
  if count(self) >= size and Slots.read(self, now) >= size then return false end
  local id, lease = unpack(holder)
  self.leases[id] = now + lease
  return true
end

function Slots.renew(self, now, _, holder)
  local id, lease = unpack(holder)
  if self.leases[id] then self.leases[id] = now + lease end
end

function Slots.release(self, _, _, holder)
  self.leases[holder[1]] = nil
end

function Slots.reset(self)
  self.leases = {}
end

function Slots.keep_until(self)
  local latest = 0
  for _, ends in pairs(self.leases) do latest = math.max(latest, ends) end
  return latest
end

function Slots.refuses(is_taken) return not is_taken end

Slots.take_back = Slots.release

return Slots
