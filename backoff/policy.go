package backoff

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// Curve is a delay that grows with each failure. A zero field is inherited, as
// [Policy] describes; an inherited Initial or Max yields to the one that is set.
type Curve struct {
	_ struct{}
	// Initial is the delay after the first failure.
	Initial time.Duration
	// Max is where the delay stops growing. Jitter comes on top of it.
	Max time.Duration
	// Factor multiplies the delay at each failure. It is at least 1; the
	// default is 2.
	Factor float64
	// Jitter is the largest fraction by which a delay is randomly lengthened.
	// It is at most 1; the default is 0.1, and [NoJitter] turns it off.
	Jitter float64
}

// NoJitter is the [Curve] Jitter that makes delays exact.
const NoJitter = -1

// Policy chooses a [Curve] by error class. The zero value has these curves:
//
//	Conflict         250ms to 1m
//	Throttled        2s to 5m
//	Blocked          30s to 10m
//	Permanent        10m to 1h
//	any other class  1s to 5m
type Policy struct {
	_ struct{}
	// Default, if its Initial or Max is set, replaces all the curves above.
	Default Curve
	// ByClass overrides Default, field by field, for single classes. The empty
	// class stands for unclassified errors.
	ByClass map[Class]Curve
}

// Validate reports the first setting that makes no sense.
func (p Policy) Validate() error {
	if err := p.Default.validate(); err != nil {
		return fmt.Errorf("backoff: default curve: %w", err)
	}
	for _, class := range slices.Sorted(maps.Keys(p.ByClass)) {
		if err := p.ByClass[class].validate(); err != nil {
			return fmt.Errorf("backoff: curve for class %q: %w", class, err)
		}
	}
	return nil
}

// Curve returns the curve in force for a class, with every field filled in.
func (p Policy) Curve(class Class) Curve {
	builtin := Curve{Initial: time.Second, Max: 5 * time.Minute, Factor: 2, Jitter: 0.1}
	if p.Default.Initial <= 0 && p.Default.Max <= 0 {
		switch class {
		case Conflict:
			builtin.Initial, builtin.Max = 250*time.Millisecond, time.Minute
		case Throttled:
			builtin.Initial = 2 * time.Second
		case Blocked:
			builtin.Initial, builtin.Max = 30*time.Second, 10*time.Minute
		case Permanent:
			builtin.Initial, builtin.Max = 10*time.Minute, time.Hour
		}
	}
	return p.ByClass[class].over(p.Default.over(builtin))
}

// Delay returns how long to wait after err, which is failure number failures,
// counting from 1. It follows the curve of err's class and is never below err's
// [RetryAfter], even if that is beyond the curve's Max. Jitter only lengthens it.
func (p Policy) Delay(err error, failures int) time.Duration {
	c := p.Curve(ClassOf(err))
	grown := float64(c.Initial) * math.Pow(c.Factor, float64(max(failures, 1)-1))
	delay := c.Max
	if grown < float64(c.Max) {
		delay = time.Duration(grown)
	}
	if after, ok := RetryAfter(err); ok {
		delay = max(delay, after)
	}
	if c.Jitter > 0 {
		extra := time.Duration(float64(delay) * min(c.Jitter, 1) * rand.Float64())
		delay += min(extra, math.MaxInt64-delay)
	}
	return delay
}

// over fills c's unset fields from base. Invalid ones count as unset, so that a
// policy nobody validated still cannot spin.
func (c Curve) over(base Curve) Curve {
	if c.Initial <= 0 {
		c.Initial = base.Initial
		if c.Max > 0 {
			c.Initial = min(c.Initial, c.Max)
		}
	}
	if c.Max <= 0 {
		c.Max = base.Max
	}
	c.Max = max(c.Max, c.Initial)
	if c.Factor < 1 || math.IsNaN(c.Factor) {
		c.Factor = base.Factor
	}
	c.Jitter = cmp.Or(c.Jitter, base.Jitter)
	return c
}

func (c Curve) validate() error {
	switch {
	case c.Initial < 0:
		return fmt.Errorf("initial delay %v is negative", c.Initial)
	case c.Max < 0:
		return fmt.Errorf("maximum delay %v is negative", c.Max)
	case c.Max > 0 && c.Initial > c.Max:
		return fmt.Errorf("initial delay %v is above the maximum %v", c.Initial, c.Max)
	case c.Factor != 0 && !within(c.Factor, 1, math.MaxFloat64):
		return fmt.Errorf("factor %v is not a finite number of at least 1", c.Factor)
	case c.Jitter != NoJitter && !within(c.Jitter, 0, 1):
		return fmt.Errorf("jitter %v is neither NoJitter nor between 0 and 1", c.Jitter)
	}
	return nil
}

// within is false for NaN.
func within(x, low, high float64) bool { return x >= low && x <= high }
