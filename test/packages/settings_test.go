package packages

import (
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

func TestSettingsWithoutEffectAreReported(t *testing.T) {
	w := parallel(t)
	w.runtimes.Temporary(w.ID, `spec: {deploymentTemplate: {spec: {selector: {matchLabels: {a: b}}, template: {spec: {imagePullSecrets: [{name: lost}],
	  containers: [{name: package-runtime, imagePullPolicy: Always}]}}}}}`)
	name, rev := w.install(w.functions, "fn", w.Push("fn:v1.0.0", w.about("Function")),
		"runtimeConfigRef: {apiVersion: example.org/v1, kind: Other, name: "+w.ID+"}", "commonLabels: {a: b}", "revisionHistoryLimit: -1", "controllerConfigRef: {name: old}")
	w.functions.Await(name, h.Cond("SettingsApplied", "False",
		"controllerConfigRef", "revisionHistoryLimit", "commonLabels", "not as a Other.example.org", "selector.matchLabels", "imagePullSecrets", "imagePullPolicy"))
	w.still()

	w.functions.Patch(name, "spec: {runtimeConfigRef: null, commonLabels: null, revisionHistoryLimit: null, controllerConfigRef: null}")
	w.functions.Await(name, healthy, h.Len("status.conditions", 2))

	// A misspelt policy must not start what the user meant to hold back.
	w.functions.Patch(name, "spec: {revisionActivationPolicy: manual, package: %q}", w.Push("fn:v2.0.0", w.about("Function"), release("2")))
	next := w.functions.Await(name, h.Not("status.currentRevision", rev), h.Cond("Installed", "False"), h.Cond("SettingsApplied", "False", "counts as Manual")).Str("status.currentRevision")
	w.revisions(w.functions).Patch(next, "spec: {desiredState: active}")
	w.functions.Await(name, h.Cond("SettingsApplied", "False", `desiredState "active"`))
}
