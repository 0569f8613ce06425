local Document = {}

function Document.fresh()
  return { text = "", expires = 0 }
end

function Document.swap(self, _, _, swap)
  if self.text ~= swap[1] then return false end
  self.text, self.expires = swap[2], swap[3]
  return true
end

function Document.keep_until(self)
  return self.expires
end

return Document
