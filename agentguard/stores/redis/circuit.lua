local Circuit = {}

function Circuit.fresh()
  return {
    phase = "closed", generation = 0, failures = 0, successes = 0, recent = "",
    opened_at = 0, probe = 0, probe_lease_ends = 0, probe_hangs_at = 0,
  }
end

local function become(self, phase)
  self.phase, self.generation = phase, self.generation + 1
  self.failures, self.successes, self.recent, self.probe_lease_ends = 0, 0, "", 0
  return phase
end

local function open(self, now)
  self.opened_at = now
  return become(self, "open")
end

local function rate_is_reached(self, rules, failed)
  if rules.failure_rate == NULL then return false end
  self.recent = string.sub(self.recent .. (failed and "x" or "."), -rules.window)
  local _, failures = string.gsub(self.recent, "x", "")
  return #self.recent >= rules.min_calls and failures / #self.recent >= rules.failure_rate
end

local function record_probe(self, now, rules, probe, failed)
  if probe == self.probe then self.probe_lease_ends = 0 end
  if failed == NULL then return "" end
  if failed then return open(self, now) end
  self.successes = self.successes + 1
  return self.successes >= rules.success_threshold and become(self, "closed") or ""
end

local function is_held(self) return self.phase == "open" and self.opened_at == FOREVER end

function Circuit.hold(self)
  open(self, FOREVER)
end

function Circuit.check_hold(self)
  if is_held(self) then return { self.generation, FOREVER } end
end

function Circuit.admit(self, now, rules, terms)
  if self.phase == "closed" then
    local success_matters = self.failures > 0 or rules.failure_rate ~= NULL
    if self.generation == 0 and not success_matters then return end
    return { self.generation, 0, 0, success_matters }
  end
  local changed_to = ""
  if self.phase == "open" then
    local wait = self.opened_at + rules.recovery_timeout - now
    if wait > ON_TIME then return { self.generation, wait } end
    changed_to = become(self, "half_open")
  end
  local wait = math.min(self.probe_lease_ends, self.probe_hangs_at) - now
  if wait > 0 then return { self.generation, wait } end
  local lease, patience = unpack(terms)
  self.probe = self.probe + 1
  self.probe_lease_ends, self.probe_hangs_at = now + lease, now + patience
  return { self.generation, 0, self.probe, true, changed_to }
end

function Circuit.record(self, now, rules, result)
  local generation, probe, failed = unpack(result)
  if generation ~= self.generation or self.phase == "open" then return "" end
  if self.phase == "half_open" then return record_probe(self, now, rules, probe, failed) end
  if failed == NULL then return "" end
  self.failures = failed and self.failures + 1 or 0
  if self.failures >= rules.failure_threshold or rate_is_reached(self, rules, failed) then
    return open(self, now)
  end
  return ""
end

function Circuit.renew(self, now, _, renewal)
  local probe, lease = unpack(renewal)
  if probe == self.probe and self.probe_lease_ends ~= 0 then self.probe_lease_ends = now + lease end
end

function Circuit.read(self, now, rules)
  local is_due = self.phase == "open" and self.opened_at + rules.recovery_timeout - now <= ON_TIME
  return is_due and "half_open" or self.phase
end

function Circuit.reset(self)
  become(self, "closed")
end

function Circuit.keep_until(self, now, rules)
  if is_held(self) then return FOREVER end
  local is_fresh = self.generation == 0 and self.failures == 0 and self.recent == ""
  return is_fresh and now or now + rules.recovery_timeout + DAY
end

function Circuit.refuses(ticket) return ticket[2] > 0 end

function Circuit.take_back(self, _, _, _, ticket)
  if ticket and ticket[3] ~= 0 then self.probe_lease_ends = 0 end
end

return Circuit
