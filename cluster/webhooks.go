package cluster

import _ "embed" // For go:embed.

// UsageWebhook is the ValidatingWebhookConfiguration that enforces Usages.
//
//go:embed webhookconfigurations/usage.yaml
var UsageWebhook []byte
