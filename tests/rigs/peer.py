"""A stand-in for llama-server, as a script. It takes a log file and a model, and last its address."""

PEER = """
import http.server, json, sys
log, host, port = sys.argv[1], sys.argv[-3], int(sys.argv[-1])

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, body=b""):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open(log, "a") as file:
            print(json.dumps(request | {"model": sys.argv[2]}), file=file)
        timings = {"predicted_n": 11, "prompt_n": 30, "prompt_ms": 2000, "predicted_ms": 500}
        self.do_GET(json.dumps({"content": "?", "timings": timings}).encode())

http.server.HTTPServer((host, port), Handler).serve_forever()
"""
