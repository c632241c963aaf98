package main

import (
	"errors"
	"time"
)

// removedFlags turn on features that Crossplane has dropped. Running without one
// that was asked for would be a silent fault.
type removedFlags struct {
	EnableExternalSecretStores bool `hidden:""`
	EnableEnvironmentConfigs   bool `hidden:""`
}

func (f *removedFlags) refuseRemoved() (err error) {
	if f.EnableExternalSecretStores {
		err = errors.New("remove --enable-external-secret-stores: Crossplane v2 dropped the feature, and nothing would be published to a StoreConfig; " +
			"first move from publishConnectionDetailsTo to writeConnectionSecretToRef")
	}
	if f.EnableEnvironmentConfigs {
		err = errors.Join(err, errors.New("remove --enable-environment-configs: function-environment-configs replaced the feature"))
	}
	return err
}

// inertFlags are accepted so that the arguments of a Crossplane v1.20 or v2
// installation work unchanged, and have no effect.
type inertFlags struct {
	// What Stillplane does in another way.
	PollInterval                             *time.Duration `hidden:""`
	CircuitBreakerBurst                      *float64       `hidden:""`
	CircuitBreakerRefillRate                 *float64       `hidden:""`
	CircuitBreakerCooldown                   *time.Duration `hidden:""`
	EnableRealtimeCompositions               bool           `default:"true" hidden:""`
	EnableCompositionWebhookSchemaValidation bool           `hidden:""`

	// Features that are always on, in Crossplane too.
	EnableCompositionRevisions               bool `hidden:""`
	EnableCompositionFunctions               bool `hidden:""`
	EnableCompositionFunctionsExtraResources bool `hidden:""`
}

// notices returns a log line for each flag that was given and whose effect a
// user would miss.
func (f *inertFlags) notices() []string {
	var lines []string
	if f.CircuitBreakerBurst != nil || f.CircuitBreakerRefillRate != nil || f.CircuitBreakerCooldown != nil {
		lines = append(lines, "The --circuit-breaker-* flags have no effect: DampingPolicy replaces them")
	}
	if f.PollInterval != nil {
		lines = append(lines, "--poll-interval has no effect: an XR is polled only if annotated with crossplane.io/poll-interval")
	}
	if !f.EnableRealtimeCompositions {
		lines = append(lines, "--enable-realtime-compositions=false has no effect: composed and required resources are always watched")
	}
	if f.EnableCompositionWebhookSchemaValidation {
		lines = append(lines, "--enable-composition-webhook-schema-validation has no effect: as in Crossplane v2, no webhook checks a Composition's patches; one that fails is reported on the XR")
	}
	return lines
}
