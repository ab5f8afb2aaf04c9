// Package link is what package volumes shares with package private and with driverkit.
// It cannot name the types of package volumes, which imports it.
package link

import "context"

// Package volumes sets these when it is initialized. Package private has their signatures.
var (
	CheckAttach       any
	Driver            any
	Identify          any
	Info              any
	ParseNode         any
	PowerOffCommand   any
	Publish           any
	VerifyWithIgnored any
)

// Devices is a CSI server's record of the devices on one node, as seen from one volume.
type Devices interface {
	// RecordedDevices is described at volumes.CSIAttach.
	RecordedDevices() (own string, others []string)
}

type sharedKey struct{}

// Shared marks the context of a read that has one batch's values and serves several.
func Shared(ctx context.Context) context.Context { return context.WithValue(ctx, sharedKey{}, true) }

// IsShared reports whether ctx has that mark.
func IsShared(ctx context.Context) bool { return ctx.Value(sharedKey{}) != nil }
