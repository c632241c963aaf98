package main

type betaCmd struct {
	Render renderCmd `cmd:"" help:"Print what a Composition makes of an XR, without a cluster."`
}
