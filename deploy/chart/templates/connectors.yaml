{{- range $name, $own := .Values.connectors }}
{{- if kindIs "string" $own }}{{ $own = fromYaml $own }}{{ end }}
{{- $defaults := dict "name" $name "spool" (dict "max_bytes" $.Values.spool.maxBytes) }}
{{- $fixed := dict "http" (dict "listen" ":9187") "spool" (dict "directory" "/var/spool/walferry") }}
{{- $settings := mergeOverwrite $defaults (deepCopy $.Values.shared) (deepCopy $own) $fixed }}
{{- $config := toYaml $settings }}
{{- /* The connector reloads all other settings by itself. */}}
{{- $ofPostgres := pick ($settings.postgres | default dict) "slot" "publication" "manage_publication" "two_phase" }}
{{- if dig "postgres" "stream_dsn" "" $settings }}{{ $_ := set $ofPostgres "stream_dsn" true }}{{ end }}
{{- $needRestart := list (pick $settings "name" "format" "encoding") (pick ($settings.kafka | default dict) "topic_prefix") $ofPostgres | toJson }}
{{- $fullName := regexReplaceAll "[^a-z0-9]+" (printf "%s-%s" $.Release.Name $name | lower) "-" | trunc 63 | trimSuffix "-" }}
{{- $labels := dict "app.kubernetes.io/name" "walferry" "app.kubernetes.io/instance" $fullName }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $fullName }}
  labels: {{- toYaml $labels | nindent 4 }}
data:
  walferry.yaml: | {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $fullName }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  replicas: {{ $.Values.replicas }}
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $labels | nindent 8 }}
      annotations: {{- merge (dict "checksum/config" (sha256sum $needRestart)) $.Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- toYaml $labels | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: walferry
          image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion | toString) | quote }}
          ports:
            - {name: http, containerPort: 9187}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml $.Values.resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/walferry, readOnly: true}
            - {name: spool, mountPath: /var/spool/walferry}
            {{- if $.Values.secretName }}
            - {name: secrets, mountPath: /run/secrets/walferry, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $fullName }}}
        - name: spool
          emptyDir: {sizeLimit: {{ $.Values.spool.sizeLimit }}}
        {{- if $.Values.secretName }}
        - name: secrets
          secret: {secretName: {{ $.Values.secretName | quote }}, defaultMode: 0440}
        {{- end }}
{{- end }}
