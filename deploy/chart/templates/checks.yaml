{{- if not .Values.connectors }}
{{- fail "Set `connectors`: see example-values.yaml." }}
{{- end }}
{{- $owners := dict }}
{{- range $name, $own := .Values.connectors }}
{{- if kindIs "string" $own }}{{ $own = fromYaml $own }}{{ end }}
{{- if hasKey $own "Error" }}{{ fail (printf "The config of %s is not YAML: %s" $name $own.Error) }}{{ end }}
{{- $config := mergeOverwrite (deepCopy $.Values.shared) (deepCopy $own) }}
{{- range $config.tables }}
{{- $table := . }}
{{- if kindIs "map" . }}{{ $table = .table }}{{ end }}
{{- if not (contains "." $table) }}{{ $table = print "public." $table }}{{ end }}
{{- $place := printf "%s %s" (dig "postgres" "dsn" "" $config) $table }}
{{- if hasKey $owners $place }}
{{- fail (printf "The connectors %s and %s both list %s. Keep it in one." (get $owners $place) $name $table) }}
{{- end }}
{{- $_ := set $owners $place $name }}
{{- end }}
{{- end }}
