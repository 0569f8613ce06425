local Buckets = machine_of("rate")
local Paced = { reset = Buckets.reset, refuses = Buckets.refuses, peek = Buckets.peek }
Paced.give_back = Buckets.give_back

function Paced.fresh()
  return {
    used = { 0, 0, 0, 0, 0 }, updated = 0, peak = 0, returns_in = 0, slowed_at = 0,
    resumes_at = 0, next_at = 0, calls = 0, recent = 0, called_at = 0,
  }
end

local function pace_at(self, now)
  local past = math.max(0, now - self.resumes_at) - self.returns_in
  if self.peak == 0 or past >= CLIMB * CLIMBS then return end
  if past < 0 then return self.peak * (1 + DROP * math.pow(past / self.returns_in, 3)) end
  return self.peak * math.exp(math.pow(past / CLIMB, 2))
end

local function mark_peak(self, now, pause)
  local pace, elapsed = pace_at(self, now), math.max(0, now - self.resumes_at)
  if not pace or elapsed > self.returns_in then
    pace = math.min(pace or FOREVER, math.max(self.recent, pace and self.peak or 1))
  elseif self.calls >= 10 and elapsed ~= 0 then
    pace = math.min(pace, (pause ~= 0 and 1.5 or 1.1) * self.calls / (elapsed + pause))
  elseif self.calls < 1 then
    pace = pace / 2
  end
  self.peak = math.max(pace, SLOWEST)
  local worthwhile = math.max(CALLS_FOR_A_THROTTLE / self.peak, TIMES_THE_PAUSE * pause)
  self.returns_in = math.min(math.max(worthwhile, SHORTEST_RETURN), LONGEST_RETURN)
  self.slowed_at, self.resumes_at, self.calls = now, math.max(self.resumes_at, now), 0
end

function Paced.wait_for(self, now, rates, demand)
  local wait, pace = Buckets.wait_for(self, now, rates, demand), pace_at(self, now)
  if demand[1] == 0 or not pace then return wait end
  return math.max(wait, math.max(0, self.next_at - now) + (demand[1] - 1) / pace)
end

function Paced.take(self, now, rates, demand)
  local calls = demand[1]
  if calls ~= 0 and self.next_at > now + SLACK then return Paced.wait_for(self, now, rates, demand) end
  local wait, pace = Buckets.take(self, now, rates, demand), pace_at(self, now)
  if wait then return wait end
  self.recent = self.recent * math.exp(math.min(0, self.called_at - now)) + calls
  self.calls, self.called_at = self.calls + calls, now
  if pace then self.next_at = math.max(self.next_at, now - CATCH_UP) + calls / pace end
end

function Paced.cancel(self, now, rates, order)
  Buckets.give_back(self, now, rates, order)
  local calls, pace = order[1][1], pace_at(self, now)
  self.calls, self.recent = math.max(0, self.calls - calls), math.max(0, self.recent - calls)
  if pace then self.next_at = math.max(self.resumes_at, self.next_at - calls / pace) end
end

function Paced.slow_down(self, now, rates, order)
  local pause = order[3]
  Buckets.give_back(self, now, rates, order)
  self.calls, self.recent = math.max(0, self.calls - 1), math.max(0, self.recent - 1)
  if self.peak == 0 or order[2] > self.slowed_at + SETTLING then mark_peak(self, now, pause) end
  if pause ~= 0 then self.resumes_at = math.max(self.resumes_at, now + pause) end
  local turn = 1 / (self.peak * (1 - DROP))
  local latest = now + math.max(turn, SETTLING)
  self.next_at = math.max(self.resumes_at, math.min(math.max(self.next_at, now) + turn, latest))
end

function Paced.keep_until(self, now, rates)
  local ends = self.peak ~= 0 and self.resumes_at + self.returns_in + CLIMB * CLIMBS or 0
  return math.max(Buckets.keep_until(self, now, rates), ends, self.called_at + CLIMB)
end

function Paced.take_back(self, now, rates, demand)
  Paced.cancel(self, now, rates, { demand, now })
end

return Paced
