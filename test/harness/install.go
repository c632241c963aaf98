package harness

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stillplane/stillplane/internal/devplane"
)

const (
	caSecret     = "crossplane-root-ca"
	clientSecret = "crossplane-tls-client"
	serverSecret = "crossplane-tls-server"
)

// chartRules are no more than the Crossplane chart grants core, so that a test
// fails if core comes to need more.
func chartRules() []rbacv1.PolicyRule {
	all := []string{"*"}
	crud := []string{"get", "list", "watch", "create", "update", "patch", "delete"}
	return []rbacv1.PolicyRule{
		{APIGroups: []string{"apiextensions.crossplane.io", "pkg.crossplane.io", "ops.crossplane.io", "protection.crossplane.io"}, Resources: all, Verbs: all},
		{APIGroups: []string{"apiextensions.k8s.io"}, Resources: []string{"customresourcedefinitions", "customresourcedefinitions/status"}, Verbs: all},
		{APIGroups: []string{""}, Resources: []string{"serviceaccounts", "services"}, Verbs: all},
		{APIGroups: []string{"", "coordination.k8s.io"}, Resources: []string{"secrets", "configmaps", "leases"}, Verbs: crud},
		{APIGroups: []string{""}, Resources: []string{"events"}, Verbs: []string{"create", "update", "patch", "delete"}},
		{APIGroups: []string{"apps"}, Resources: []string{"deployments"}, Verbs: crud},
		{APIGroups: []string{"admissionregistration.k8s.io"}, Resources: []string{"validatingwebhookconfigurations", "mutatingwebhookconfigurations"}, Verbs: crud},
	}
}

// install does what the chart and the kubelet would: it gives core an identity,
// runs core init, and mounts the certificates.
func (s *Suite) install(ctx context.Context) error {
	ns := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: SystemNamespace}}
	if _, err := s.typed.CoreV1().Namespaces().Create(ctx, ns, metav1.CreateOptions{}); err != nil {
		return err
	}
	if err := s.grant(ctx, "crossplane", chartRules()...); err != nil {
		return err
	}
	cfg, err := s.plane.User(coreUser, "system:serviceaccounts")
	if err != nil {
		return err
	}
	if !s.Direct {
		if s.proxy, err = newProxy(cfg); err != nil {
			return err
		}
		cfg = s.proxy.config()
	}
	if err := devplane.WriteKubeconfig(cfg, filepath.Join(s.dir, "core.kubeconfig")); err != nil {
		return err
	}
	args := []string{"core", "init"}
	mounts := map[string]string{clientSecret: "tls"}
	if !s.NoWebhooks {
		ports, err := devplane.FreePorts(1)
		if err != nil {
			return err
		}
		s.webhookPort, mounts[serverSecret] = ports[0], "webhook-tls"
		args = append(args, "--enable-webhooks", "--tls-server-secret-name="+serverSecret, "--webhook-url=https://"+loopback(s.webhookPort))
	}
	out, err := s.command(ctx, args...).CombinedOutput()
	// Upstream's init uses its CRDs before they are served, and relies on the kubelet to run it again.
	for tries := 0; err != nil && s.Binary != "" && tries < 3; tries++ {
		out, err = s.command(ctx, args...).CombinedOutput()
	}
	if err != nil {
		return fmt.Errorf("core init: %w\n%s", err, out)
	}

	secrets := s.typed.CoreV1().Secrets(SystemNamespace)
	ca, err := secrets.Get(ctx, caSecret, metav1.GetOptions{})
	if err != nil {
		return err
	}
	authority, err := devplane.LoadAuthority(devplane.KeyPair{Cert: ca.Data["tls.crt"], Key: ca.Data["tls.key"]})
	if err != nil {
		return err
	}
	server, err := authority.IssueServer(devplane.Loopback, FunctionHost)
	if err != nil {
		return err
	}
	s.functionTLS = map[string][]byte{"ca.crt": authority.CertPEM(), "tls.crt": server.Cert, "tls.key": server.Key}

	for name, dir := range mounts {
		secret, err := secrets.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if err := devplane.WriteFiles(filepath.Join(s.dir, dir), secret.Data); err != nil {
			return err
		}
	}
	return nil
}

func (s *Suite) grant(ctx context.Context, name string, rules ...rbacv1.PolicyRule) error {
	meta := metav1.ObjectMeta{Name: name}
	if _, err := s.typed.RbacV1().ClusterRoles().Create(ctx, &rbacv1.ClusterRole{ObjectMeta: meta, Rules: rules}, metav1.CreateOptions{}); err != nil {
		return err
	}
	_, err := s.typed.RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta,
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: name},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: coreUser}},
	}, metav1.CreateOptions{})
	return err
}

// command inherits almost nothing: the caller's own cluster, HTTP proxy and
// settings must not reach the binary.
func (s *Suite) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, s.binary, args...)
	cmd.Args[0] = "crossplane" // Upstream's binary takes its field manager from this.
	cmd.Env = []string{
		"HOME=" + s.dir,
		"KUBECONFIG=" + filepath.Join(s.dir, "core.kubeconfig"),
		"POD_NAMESPACE=" + SystemNamespace,
		"ENABLE_WEBHOOKS=false",
		"TLS_CA_SECRET_NAME=" + caSecret,
		"TLS_CLIENT_SECRET_NAME=" + clientSecret,
		"TLS_CLIENT_CERTS_DIR=" + filepath.Join(s.dir, "tls"),
		"XPKG_CACHE_DIR=" + filepath.Join(s.dir, "xpkg"),
	}
	cmd.Env = append(cmd.Env, s.Environ...)
	if path := os.Getenv("CRDS_PATH"); path != "" {
		cmd.Env = append(cmd.Env, "CRDS_PATH="+path)
	}
	return cmd
}
