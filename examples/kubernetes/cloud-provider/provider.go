package main

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	corelisters "k8s.io/client-go/listers/core/v1"
	cloudprovider "k8s.io/cloud-provider"

	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/kube"
)

// provider is a cloud provider that knows about instances and nothing else.
type provider struct {
	name      string
	instances instances
}

func newProvider(client *volumes.Client, nodes corelisters.NodeLister, opts *kube.InstancesOptions) (cloudprovider.Interface, error) {
	lifecycle, err := kube.NewInstances(client, nodes, opts)
	if err != nil {
		return nil, err
	}
	return provider{client.Provider(), instances{lifecycle}}, nil
}

func (p provider) ProviderName() string                           { return p.name }
func (p provider) InstancesV2() (cloudprovider.InstancesV2, bool) { return p.instances, true }

func (provider) Initialize(cloudprovider.ControllerClientBuilder, <-chan struct{}) {}

func (provider) HasClusterID() bool                               { return true }
func (provider) Instances() (cloudprovider.Instances, bool)       { return nil, false }
func (provider) LoadBalancer() (cloudprovider.LoadBalancer, bool) { return nil, false }
func (provider) Zones() (cloudprovider.Zones, bool)               { return nil, false }
func (provider) Clusters() (cloudprovider.Clusters, bool)         { return nil, false }
func (provider) Routes() (cloudprovider.Routes, bool)             { return nil, false }

// instances gets InstanceExists and InstanceShutdown from kube.Instances.
type instances struct{ *kube.Instances }

func (i instances) InstanceMetadata(ctx context.Context, node *corev1.Node) (*cloudprovider.InstanceMetadata, error) {
	vm, err := i.Instance(ctx, node)
	if err != nil {
		return nil, err
	}
	return &cloudprovider.InstanceMetadata{
		ProviderID: node.Spec.ProviderID, InstanceType: vm.Type, Zone: vm.Zone, Region: vm.Region,
	}, nil
}
