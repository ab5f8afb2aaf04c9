package vspheresim

import (
	"github.com/attachkit/attachkit/providers/vsphere"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

var _ volumestest.Simulator = (*Sim)(nil)

// Driver returns a driver with a session of its own. opts may be nil.
func (s *Sim) Driver(opts *vsphere.Options) (*vsphere.Driver, error) {
	client, login, err := s.Connect()
	if err != nil {
		return nil, err
	}
	return vsphere.New([]vsphere.VCenter{{Client: client, Login: login}}, opts)
}

// NewDriver implements [volumestest.Simulator].
func (s *Sim) NewDriver() (volumes.Driver, error) {
	driver, err := s.Driver(nil)
	if err != nil {
		return nil, err
	}
	return driver, nil
}
