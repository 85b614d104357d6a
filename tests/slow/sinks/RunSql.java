import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;

/** Runs a file of Flink SQL in this process, on loopback, as the SQL client would on a cluster. */
public class RunSql {
    public static void main(String[] arguments) throws Exception {
        var settings = new Configuration();
        for (var name : new String[] {"jobmanager.bind-host", "taskmanager.bind-host", "rest.bind-address"}) {
            settings.setString(name, "127.0.0.1");
        }
        settings.setString("parallelism.default", "2");
        settings.setString("restart-strategy.type", "none");
        var flink = TableEnvironment.create(settings);
        for (var statement : Files.readString(Path.of(arguments[0])).replaceAll("(?m)^--.*$", "").split(";\n")) {
            var quoted = statement.strip().split("'");
            if (quoted[0].equals("SET ")) {
                flink.getConfig().set(quoted[1], quoted[3]);
            } else if (!statement.isBlank()) {
                flink.executeSql(statement).await();
            }
        }
    }
}
