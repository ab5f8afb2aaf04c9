package backoff

// Scopes counts the scopes that the limiter remembers.
func (l *Limiter) Scopes() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.scopes)
}
