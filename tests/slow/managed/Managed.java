import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.List;
import java.util.Map;
import java.util.Set;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.internals.secured.BasicOAuthBearerToken;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Makes a broker behave as managed ones do. Each part is steered by a file in the folder `managed.folder`. */
public class Managed {
    static Path file(String name) {
        return Path.of(System.getProperty("managed.folder"), name);
    }

    /** Refuses the settings that a file named after the topic's prefix lists. */
    public static class Policy implements CreateTopicPolicy {
        public void validate(RequestMetadata request) {
            var refused = file(request.topic().split("\\.")[0]);
            try {
                if (Files.exists(refused) && Files.readAllLines(refused).stream().anyMatch(request.configs()::containsKey)) {
                    throw new PolicyViolationException("This plan does not allow such a topic");
                }
            } catch (java.io.IOException error) {
                throw new IllegalStateException(error);
            }
        }

        public void configure(Map<String, ?> settings) {}

        public void close() {}
    }

    /** Stands in for a cloud's check of a token: it notes each, and takes it unless it is expired or the file `refuse` is there. */
    public static class AnyToken implements AuthenticateCallbackHandler {
        public void handle(Callback[] callbacks) throws java.io.IOException {
            for (var each : callbacks) {
                if (each instanceof OAuthBearerValidatorCallback login) {
                    Files.writeString(file("tokens"), login.tokenValue() + "\n", StandardOpenOption.CREATE, StandardOpenOption.APPEND);
                    long now = System.currentTimeMillis();
                    if (Files.exists(file("refuse")) || expiry(login.tokenValue()) < now / 1000) {
                        login.error("invalid_token", null, null);
                    } else {
                        login.token(new BasicOAuthBearerToken(login.tokenValue(), Set.of(), now + 60_000, "cdc", now));
                    }
                }
            }
        }

        static long expiry(String token) {
            var parts = token.split("\\.");
            var claims = parts.length == 3 ? new String(java.util.Base64.getUrlDecoder().decode(parts[1])) : "";
            return claims.isEmpty() ? Long.MAX_VALUE : Long.parseLong(claims.replaceAll(".*\"exp\": (\\d+).*", "$1"));
        }

        public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

        public void close() {}
    }
}
