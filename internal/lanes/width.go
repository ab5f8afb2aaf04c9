package lanes

import "time"

// narrowedFor is how long a push-back is remembered.
const narrowedFor = 5 * time.Minute

// width is a cap on running batches that narrows when the server pushes back,
// and widens by one after each full round without that.
type width struct {
	limit     int // configured; zero is none
	narrowed  int // in force before until
	until     time.Time
	running   int
	refused   int // running batches that the server had no room for
	successes int // since narrowed last changed
}

func (w *width) isNarrowed(now time.Time) bool { return now.Before(w.until) }

func (w *width) hasRoom(now time.Time) bool {
	return below(w.running, w.limit) && (!w.isNarrowed(now) || w.running < w.narrowed)
}

// narrow sets the cap to the number of batches that the server did take.
func (w *width) narrow(now time.Time) {
	w.refused++
	taken := max(w.running-w.refused, 1)
	if !w.isNarrowed(now) || taken < w.narrowed {
		w.narrowed = taken
	}
	w.until, w.successes = now.Add(narrowedFor), 0
}

func (w *width) release(refused bool) {
	w.running--
	if refused {
		w.refused--
		return
	}
	if w.successes++; w.successes > w.narrowed {
		w.narrowed, w.successes = w.narrowed+1, 0
	}
}
