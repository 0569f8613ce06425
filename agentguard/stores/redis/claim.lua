-- A result is JSON text that passes through unread.
local Claim = {}
local NO_RESULT = "null"

function Claim.fresh()
  return {
    status = "free", holder = "", arguments = "", lease_ends = 0, expires = 0, result = NO_RESULT,
  }
end

function Claim.read(self, now)
  if now >= self.expires then return { "free", "", NO_RESULT } end
  local is_orphaned = self.status == "running" and now >= self.lease_ends
  return { is_orphaned and "unknown" or self.status, self.holder, self.result }
end

function Claim.renew(self, now, ttl, holder)
  local id, lease = unpack(holder)
  if self.status == "running" and self.holder == id then
    self.lease_ends = now + lease
    self.expires = self.lease_ends + math.max(ttl, KEEP_UNKNOWN)
  end
end

function Claim.bid(self, now, ttl, bid)
  local holder, arguments = unpack(bid)
  local standing = Claim.read(self, now)
  if standing[1] ~= "free" then
    return arguments == self.arguments and standing or { "other_arguments", "", NO_RESULT }
  end
  self.status, self.holder, self.arguments, self.result = "running", holder[1], arguments, NO_RESULT
  Claim.renew(self, now, ttl, holder)
  return { "yours", "", NO_RESULT }
end

Claim["end"] = function(self, now, ttl, ending)
  local holder, new_status, new_result = unpack(ending)
  local status, _, result = unpack(Claim.read(self, now))
  local is_open
  if holder == NULL then
    is_open = status == "unknown" or (status == "done" and result == NO_RESULT)
  else
    is_open = (status == "running" or status == "unknown") and holder == self.holder
  end
  if is_open then
    local keep_for = { free = 0, done = ttl, unknown = math.max(ttl, KEEP_UNKNOWN) }
    self.status, self.result, self.expires = new_status, new_result, now + keep_for[new_status]
  end
  return is_open
end

function Claim.reset(self, now)
  self.status, self.result, self.expires = "free", NO_RESULT, now
end

function Claim.keep_until(self)
  return self.expires
end

function Claim.refuses(standing) return standing[1] ~= "yours" end

function Claim.take_back(self, now, ttl, bid)
  Claim["end"](self, now, ttl, { bid[1][1], "free", NO_RESULT })
end

return Claim
