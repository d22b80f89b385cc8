package applockgrpc

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"gorm.io/gorm"

	"github.com/gorm-applock/applock"
	"github.com/gorm-applock/applock/once"
)

// IdempotentConfig sets up [Idempotent]. Methods and Scope are required.
type IdempotentConfig struct {
	// Methods are the full names of the unary methods to protect, as in generated code's
	// constants: "/billing.Invoices/Finalize". Other calls pass through.
	Methods []string
	// Scope returns the authenticated tenant or user, in up to 1,024 bytes. Each scope has its own
	// keys. It is stored as text, so do not use a token. An empty scope is PermissionDenied.
	Scope func(context.Context) string
	// Optional lets a call without a key run. It gets a transaction too, but nothing is stored.
	Optional bool
	// Table holds the responses, and must have been migrated. The default is [once.DefaultTable].
	Table once.Table

	_ struct{}
}

const (
	// resourcePrefix sorts before the names that the handler goes on to lock. It never changes.
	resourcePrefix = "!idempotency-grpc:"
	maxKeyBytes    = 255
	maxScopeBytes  = 1024
)

// Idempotent returns an interceptor that runs a call once for each "idempotency-key" in its
// metadata. The response is stored in the handler's transaction. A retry with the same method and
// an equal request gets it again, with the header "idempotent-replayed: true" but without the
// handler's own headers and trailers. An error is not stored.
//
// A duplicate of a running call waits for it, up to the plugin's [applock.Timeout].
func Idempotent(db *gorm.DB, config IdempotentConfig) (grpc.UnaryServerInterceptor, error) {
	if err := checkDB(db, nil); err != nil {
		return nil, err
	}
	if config.Scope == nil || len(config.Methods) == 0 {
		return nil, fmt.Errorf("%w: IdempotentConfig needs Methods and Scope", applock.ErrInvalid)
	}
	config.Table = cmp.Or(config.Table, once.DefaultTable)
	if _, err := config.Table.DDL(db.Name()); err != nil { // checks the name and the dialect
		return nil, err
	}
	responses := map[string]protoreflect.MessageType{}
	for _, method := range config.Methods {
		response, err := responseOf(method)
		if err != nil {
			return nil, err
		}
		responses[method] = response
	}
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		response, protected := responses[info.FullMethod]
		if !protected {
			return handler(ctx, request)
		}
		c := newCall(ctx, db, request, info, handler)
		keys := slices.Compact(metadata.ValueFromIncomingContext(ctx, "idempotency-key")) // a client that retries may add it again
		switch {
		case len(keys) == 0 && config.Optional && c.joins:
			return c.finish(c.db.Transaction(c.runIn))
		case len(keys) == 0 && config.Optional: // under a name that is never busy
			return c.finish(applock.WithAppLock(c.db, resourcePrefix+rand.Text(), c.runIn, applock.Retry(0)))
		}
		op, err := c.identify(config.Scope(ctx), keys)
		if err != nil {
			return c.finish(err)
		}
		return c.finish(c.runOnce(config.Table, op, response))
	}, nil
}

// responseOf returns the response's type of a unary method. A misspelt name would protect nothing.
func responseOf(fullMethod string) (protoreflect.MessageType, error) {
	name := strings.ReplaceAll(strings.TrimPrefix(fullMethod, "/"), "/", ".")
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name))
	method, ok := found.(protoreflect.MethodDescriptor)
	if !ok || method.IsStreamingClient() || method.IsStreamingServer() || fullMethod != fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name()) {
		return nil, fmt.Errorf("%w: %q is not the /package.Service/Method of a unary method in this program", applock.ErrInvalid, fullMethod)
	}
	return protoregistry.GlobalTypes.FindMessageByName(method.Output().FullName())
}

// identify names the call's operation. Records outlive a deployment, so the formats never change.
func (c *call) identify(scope string, keys []string) (once.Op, error) {
	switch {
	case scope == "":
		return once.Op{}, status.Error(codes.PermissionDenied, "the call belongs to no known client")
	case len(scope) > maxScopeBytes:
		return once.Op{}, fmt.Errorf("applockgrpc: Scope returned %d bytes and the limit is %d", len(scope), maxScopeBytes)
	case len(keys) != 1 || keys[0] == "" || len(keys[0]) > maxKeyBytes:
		return once.Op{}, status.Errorf(codes.InvalidArgument, "the call needs one idempotency-key of 1 to %d bytes in its metadata", maxKeyBytes)
	}
	request, err := marshal(c.request)
	return once.Op{
		Resource: resourcePrefix + url.QueryEscape(scope) + ":" + url.QueryEscape(keys[0]),
		ID:       keys[0],
		Request:  append([]byte(c.method+"\n"), request...),
	}, err
}

// marshal gives equal messages the same bytes, in whatever order the client sent their fields.
func marshal(value any) ([]byte, error) {
	message, ok := value.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("applockgrpc: %T is no protobuf message", value)
	}
	return proto.MarshalOptions{Deterministic: true}.Marshal(message)
}

// runOnce runs the handler, or takes the call's response from op's record.
func (c *call) runOnce(table once.Table, op once.Op, response protoreflect.MessageType) error {
	var stored []byte
	var replayed bool
	do := func(db *gorm.DB) (err error) {
		stored, replayed, err = once.DoIn(db, table, op, func(tx *gorm.DB) ([]byte, error) {
			if err := c.runIn(tx); err != nil {
				return nil, err
			}
			return marshal(c.response)
		}, applock.Retry(0))
		return err
	}
	if err := c.inLockOrder(op.Resource, do); err != nil || !replayed {
		return err
	}
	message := response.New().Interface()
	if err := proto.Unmarshal(stored, message); err != nil {
		return fmt.Errorf("applockgrpc: decode the stored response: %w", err)
	}
	c.response = message
	// It fails only if an outer interceptor has sent the header, and the response is still good.
	_ = grpc.SetHeader(c.db.Statement.Context, metadata.Pairs("idempotent-replayed", "true"))
	return nil
}

// inLockOrder calls do, which locks resource. After an outer interceptor's names it must not wait.
func (c *call) inLockOrder(resource string, do func(*gorm.DB) error) error {
	if !c.joins {
		return do(c.db)
	}
	ran, err := applock.TryWithAppLock(c.db, resource, do)
	if !ran && err == nil {
		return fmt.Errorf("%w: a call with this key is still running", applock.ErrTimeout)
	}
	return err
}
