package gcepd

import (
	"sync"
	"time"
)

const (
	memoSize = 1024
	memoAge  = time.Hour
)

// memo is a small, expiring map of facts that can be learnt again. Its zero value
// is empty.
type memo[K comparable, V any] struct {
	mu      sync.Mutex
	entries map[K]memoEntry[V]
}

type memoEntry[V any] struct {
	value V
	at    time.Time
}

func (m *memo[K, V]) get(key K) (value V, ok bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	entry, ok := m.entries[key]
	if !ok || time.Since(entry.at) > memoAge {
		return value, false
	}
	return entry.value, true
}

func (m *memo[K, V]) put(key K, value V) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.entries == nil || len(m.entries) >= memoSize {
		m.entries = map[K]memoEntry[V]{}
	}
	m.entries[key] = memoEntry[V]{value, time.Now()}
}
