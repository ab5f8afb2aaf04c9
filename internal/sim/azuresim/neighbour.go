package azuresim

// Spend acts as a neighbour who takes tokens from Resource Manager's buckets for
// the default subscription, as far as they have any.
func (s *Sim) Spend(reads, writes int) {
	s.lock()
	defer s.mu.Unlock()
	for write, tokens := range map[bool]int{false: reads, true: writes} {
		b := s.armBucket(Subscription, write)
		b.tokens = max(0, b.tokens-tokens)
	}
}
