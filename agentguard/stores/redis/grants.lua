local Grants = {}

function Grants.fresh()
  return { open = {}, expires = 0 }
end

function Grants.issue(self, now, ttl, token)
  if now >= self.expires or #self.open == 0 then self.open = { token } end
  self.expires = now + ttl
  return self.open[1]
end

function Grants.spend(self, now, _, token)
  for index, open in ipairs(now < self.expires and self.open or {}) do
    if open == token then
      table.remove(self.open, index)
      return true
    end
  end
  return false
end

function Grants.restore(self, now, ttl, token)
  if now >= self.expires then self.open = {} end
  table.insert(self.open, 1, token)
  self.expires = now + ttl
end

function Grants.reset(self)
  self.open = {}
end

function Grants.keep_until(self, now)
  return #self.open > 0 and self.expires or now
end

function Grants.refuses(is_spent) return not is_spent end

Grants.take_back = Grants.restore

return Grants
