package ebs

import (
	"maps"
	"strings"
	"sync"
	"time"
)

const (
	generationSpan = time.Hour
	generationSize = 100_000
)

// fading is a map by instance ID that forgets what has not been used for one or
// two generations. It needs no timer, and holds at most two generations' worth.
type fading[V any] struct {
	young, old map[string]*V
	born       time.Time
}

// find returns nil if nothing is remembered.
func (f *fading[V]) find(id string, now time.Time) *V {
	if age := now.Sub(f.born); age >= generationSpan || len(f.young) >= generationSize {
		f.old, f.young, f.born = f.young, map[string]*V{}, now
		if age >= 2*generationSpan {
			f.old = nil
		}
	}
	value := f.young[id]
	if value == nil {
		if value = f.old[id]; value != nil {
			f.young[strings.Clone(id)] = value
		}
	}
	return value
}

func (f *fading[V]) findOrAdd(id string, now time.Time) *V {
	value := f.find(id, now)
	if value == nil {
		value = new(V)
		f.young[strings.Clone(id)] = value
	}
	return value
}

// directory remembers where instances are, and which were missing. It only
// decides how to ask; no answer comes from it.
type directory struct {
	mu      sync.Mutex
	entries fading[directoryEntry]
}

type directoryEntry struct {
	zone         string
	missingSince time.Time
}

func (d *directory) hintZone(id, zone string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if entry := d.entries.findOrAdd(id, time.Now()); entry.zone == "" {
		entry.zone = strings.Clone(zone)
	}
}

func (d *directory) lookup(id string) directoryEntry {
	d.mu.Lock()
	defer d.mu.Unlock()
	if entry := d.entries.find(id, time.Now()); entry != nil {
		return *entry
	}
	return directoryEntry{}
}

// record notes a successful lookup, whose instance is nil if it was missing.
func (d *directory) record(id string, i *instance) {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	switch entry := d.entries.findOrAdd(id, now); {
	case i != nil:
		*entry = directoryEntry{zone: i.zone}
	case entry.missingSince.IsZero():
		entry.missingSince = now
	}
}

// ledger remembers what this driver has done to each node.
type ledger struct {
	mu    sync.Mutex
	nodes fading[nodeLedger]
}

type nodeLedger struct {
	slots  map[string]*slotUse
	writes map[string]recentWrite // by volume
	// lostUndos has, by volume, when reads must show what became of a detach that
	// was to take back an attach, and whose outcome is unknown.
	lostUndos map[string]time.Time
}

// recentWrite is a confirmed attach or detach. It never answers for the cloud,
// since another writer may have undone it; it makes a contrary read suspect.
type recentWrite struct {
	attached bool
	// shownBy is when even a lagging read must show it.
	shownBy time.Time
}

// writeMemory is how long a write is remembered once every read shows it.
const writeMemory = time.Minute

func (w recentWrite) forgotten(now time.Time) bool { return now.Sub(w.shownBy) > writeMemory }

func (l *ledger) recordWrite(node, volumeID string, write recentWrite) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	n := l.nodes.findOrAdd(node, now)
	// A new map, so that the one that recentWrites returned is never changed.
	writes := map[string]recentWrite{volumeID: write}
	for id, earlier := range n.writes {
		if id != volumeID && !earlier.forgotten(now) {
			writes[id] = earlier
		}
	}
	n.writes = writes
}

// forgetWrite is for a volume that is about to be attached again.
func (l *ledger) forgetWrite(node, volumeID string) { l.recordWrite(node, volumeID, recentWrite{}) }

// recentWrites may include forgotten writes. The map must not be changed.
func (l *ledger) recentWrites(node string) map[string]recentWrite {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := l.nodes.find(node, time.Now()); n != nil {
		return n.writes
	}
	return nil
}

// justDetached reports whether a read sent at the given time may still show an
// attachment that this driver has ended.
func (l *ledger) justDetached(node, volumeID string, at time.Time) bool {
	write := l.recentWrites(node)[volumeID]
	return !write.attached && at.Before(write.shownBy)
}

func (l *ledger) recordLostUndo(node, volumeID string, shownBy time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	n := l.nodes.findOrAdd(node, now)
	if n.lostUndos == nil {
		n.lostUndos = map[string]time.Time{}
	}
	maps.DeleteFunc(n.lostUndos, func(_ string, shownBy time.Time) bool { return now.After(shownBy) })
	n.lostUndos[volumeID] = shownBy
}

// lostUndoShownBy is zero, or in the past, if there is no lost undo to wait for.
func (l *ledger) lostUndoShownBy(node, volumeID string) time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := l.nodes.find(node, time.Now()); n != nil {
		return n.lostUndos[volumeID]
	}
	return time.Time{}
}
