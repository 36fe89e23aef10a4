{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- $tolerations := .Values.tolerations }}
{{- if .Values.gpus.count }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpus.resource (int .Values.gpus.count))) }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "despina.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "despina.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "despina.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "despina.name" . | quote }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.timeoutSeconds 15 }}
      {{- with .Values.gpus.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson $tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "despina.selector" . | nindent 14 }}
      containers:
        - name: despina
          image: {{ printf "%s:%s" (required "set image.repository to an image built from deploy/Dockerfile" .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- include "despina.args" . | nindent 12 }}
          env: {{ toJson .Values.env }}
          envFrom: {{ toJson .Values.envFrom }}
          resources: {{ toJson $resources }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # The metrics port's probes need no key and no certificate. Like the others, it opens once the models have loaded.
          startupProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add .Values.startupSeconds 1) 2 }}
          livenessProbe:
            httpGet: {path: /v2/health/live, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 6
            failureThreshold: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if .Values.repository.volume }}
            - {name: models, mountPath: /models, readOnly: true, subPath: {{ quote .Values.repository.subPath }}}
            {{- end }}
            {{- if .Values.apiKeys.secretName }}
            - {name: api-keys, mountPath: /etc/despina/api-keys, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/despina/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }}}}
        {{- with .Values.repository.volume }}
        - {{ merge (dict "name" "models") . | toJson }}
        {{- end }}
        {{- with .Values.apiKeys.secretName }}
        - {name: api-keys, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
