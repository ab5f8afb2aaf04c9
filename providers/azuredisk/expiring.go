package azuredisk

import (
	"maps"
	"sync"
	"time"
)

// expiring is a map whose entries lapse. Writers sweep it, so it needs no
// goroutine. The zero value is empty.
type expiring[K comparable, V any] struct {
	mu      sync.Mutex
	entries map[K]expiringEntry[V]
	sweepAt time.Time
}

type expiringEntry[V any] struct {
	value V
	until time.Time
}

func (e *expiring[K, V]) get(key K) (value V, ok bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if entry, ok := e.entries[key]; ok && time.Now().Before(entry.until) {
		return entry.value, true
	}
	return value, false
}

func (e *expiring[K, V]) put(key K, value V, life time.Duration) {
	e.mu.Lock()
	defer e.mu.Unlock()
	now := time.Now()
	if e.entries == nil {
		e.entries = map[K]expiringEntry[V]{}
	}
	if now.After(e.sweepAt) {
		maps.DeleteFunc(e.entries, func(_ K, entry expiringEntry[V]) bool { return !now.Before(entry.until) })
		e.sweepAt = now.Add(time.Minute)
	}
	e.entries[key] = expiringEntry[V]{value, now.Add(life)}
}

func (e *expiring[K, V]) drop(key K) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.entries, key)
}
